"""The layouts and strategies that a test can force."""

LAYOUTS = ("soa", "aos", "blocks")
STRATEGIES = ("copies", "owners", "colours", "gather")


def pin(rng, store, tables, way):
    """`tables` maps relations to fields. Seven ways in a row cover every kind of pin."""
    way %= 7
    for relation, fields in tables.items() if way else ():
        if way <= 3:
            store.pin_layout(relation, LAYOUTS[way - 1])
            continue
        for layout in LAYOUTS[way - 4], rng.choice(LAYOUTS):
            store.pin_layout(rng.sample(fields, rng.randint(1, min(3, len(fields)))), layout)
