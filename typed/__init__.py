"""What annotations name: scalars, vectors, structs, maths and schemas."""
