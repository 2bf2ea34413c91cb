"""Whether a segment meets a triangle, by linear programming in Python's integers."""


def meets(p, q, a, b, c):
    """Whether p + t (q - p) = a + u (b - a) + v (c - a) for some t, u and v within their ranges.

    A row holds the coefficients of t, u, v and 1. The unknowns go by Fourier-Motzkin elimination.
    """
    axes = zip(*(map(int, point) for point in (p, q, a, b, c)), strict=True)
    zero = [(q - p, a - b, a - c, p - a) for p, q, a, b, c in axes]
    not_negative = [(1, 0, 0, 0), (-1, 0, 0, 1), (0, 1, 0, 0), (0, 0, 1, 0), (0, -1, -1, 1)]
    for k in range(3):
        if pivot := next((row for row in zero if row[k]), None):
            pivot = pivot if pivot[k] > 0 else [-x for x in pivot]
            zero = [_without(k, row, pivot) for row in zero]
            not_negative = [_without(k, row, pivot) for row in not_negative]
        else:
            below, above = ([row for row in not_negative if s * row[k] > 0] for s in (1, -1))
            not_negative = [row for row in not_negative if not row[k]]
            not_negative += [_without(k, high, low) for low in below for high in above]
    return not any(row[3] for row in zero) and all(row[3] >= 0 for row in not_negative)


def _without(k, row, pivot):
    return [x * pivot[k] - y * row[k] for x, y in zip(row, pivot, strict=True)]
