"""Small simulations to learn from, written with the public API alone."""

# A demo's name, with its module and its line of help. The module has `add_arguments(parser)` and
# `run(store, options)`, and is imported only when it is chosen.
DEMOS = {
    "springs": ("springs", "a body of springs, stretched and let go"),
    "heat": ("heat", "heat conduction on a surface"),
    "fluids": ("fluids", "stable fluids with tracers, by Jacobi or by FFT"),
    "fem": ("fem", "an elastic solid, by implicit finite elements"),
    "lulesh": ("lulesh", "the Sedov blast wave of the LULESH benchmark"),
    "euler": ("euler", "compressible flow, by finite volumes"),
    "shallow-water": ("shallow_water", "shallow water on the sphere"),
    "mpm": ("mpm", "the material point method"),
    "skinning": ("skinning", "a surface that follows a skeleton"),
    "rain": ("rain", "drops that bounce off a surface"),
    "intersections": ("intersections", "where a surface passes through itself, found exactly"),
    "granular": ("granular", "spheres that slump and settle in a box"),
    "dam-break": ("dam_break", "a column of water that collapses, by SPH"),
    "tower": ("tower", "a tower of bricks that is knocked down"),
    "drape": ("drape", "a cloth that falls on a ball, by XPBD"),
    "cloth": ("cloth", "a sheet that folds, on a mesh that adapts"),
    "level-set": ("level_set", "a dumbbell that pinches off, on a sparse grid"),
    "enright": ("enright", "a sphere that a flow stretches and restores, remeshed at every step"),
    "tomography": ("tomography", "hidden wave speeds, recovered from recordings by gradients"),
    "walker": ("walker", "a soft body that learns to walk to a target"),
}
