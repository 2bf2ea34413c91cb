"""`fmod` and the reduction of huge angles in WGSL, on integers as wide as the floats."""

from __future__ import annotations

from relalg.backends.elementary.constants import PI, two_over_pi
from relalg.backends.elementary.trigonometric import REACH
from relalg.backends.wgpu.maths_emitter import Format
from relalg.staging.ir.types import Scalar

# A size is significand * 2^(exponent - bias - fraction bits), subnormal or not.
_PARTS = """
fn m_exponent_$F(size: $U) -> u32 { return max(u32(size >> $FRACTION), 1u); }
fn m_significand_$F(size: $U) -> $U {
  return size - ($U(m_exponent_$F(size) - 1u) << $FRACTION);
}
fn m_zeros_$F(a: $U) -> u32 { return $ZEROS; }
"""

# The remainder of significand * 2^gap. A wide gap takes a few squarings, where long division would
# take a loop, and some drivers ration the turns of loops. In `m_product`, the quotient is out by
# less than 64, so the remainder fits in a word even though the products wrap.
_FMOD = """
fn m_product_$F(a: $U, b: $U, divisor: $U) -> $U {
  let quotient = $U($F(a) * $F(b) / $F(divisor));
  return (a * b - (quotient - 64) * divisor) % divisor;
}
fn m_fmod_$F(x: $U, y: $U) -> $U {
  let a = x & $SIZE;
  let b = y & $SIZE;
  if (a >= $INFINITY) | (b > $INFINITY) | (b == 0) { return $SIZE; }
  if a < b { return x; }
  let exponent = m_exponent_$F(b);
  let divisor = m_significand_$F(b);
  let gap = m_exponent_$F(a) - exponent;
  var rest = (m_significand_$F(a) << select(gap, 0u, gap > $SPARE)) % divisor;
  if gap > $SPARE {
    var power = ($U(1) << (gap >> $SQUARINGS)) % divisor;
$SQUARE
    rest = m_product_$F(rest, power, divisor);
  }
  let up = min(m_zeros_$F(rest) - $SPARE, exponent - 1u);
  let size = (rest << up) + ($U(exponent - 1u - up) << $FRACTION);
  return select(size, $U(), rest == 0) | (x & $SIGN);
}
"""
_SQUARE = "    power = m_product_$F(power, power << ((gap >> ${BIT}u) & 1u), divisor);"

# Payne and Hanek's reduction. The bits of 2/pi before a window of three words add whole turns,
# and those after it are too small to matter. Of the product, high:low keeps two bits of n and then
# r / (pi/2). No float is so near a multiple of pi/2 that a whole word of that is zero.
_HUGE_ANGLES = """
fn m_high_product_$F(a: $U, b: $U) -> $U {
  let first = (a >> $HALF) * (b & $LOW) + (((a & $LOW) * (b & $LOW)) >> $HALF);
  let second = (a & $LOW) * (b >> $HALF) + (first & $LOW);
  return (a >> $HALF) * (b >> $HALF) + (first >> $HALF) + (second >> $HALF);
}
fn m_funnel_$F(high: $U, low: $U, count: u32) -> $U {
  return (high << count) | ((low >> 1u) >> ($TOP - count));
}
fn m_mend_angle_$F(size: $U, n: $U, r: $U) -> vec2<$U> {
  if (size <= $REACH) | (size >= $INFINITY) { return vec2(n, r); }
  var words = array($WORDS);
  let start = m_exponent_$F(size) - $ORIGIN;
  let i = start / $WIDTH;
  let skip = start % $WIDTH;
  let w = vec4(words[i], words[i + 1u], words[i + 2u], words[i + 3u]);
  let m = m_significand_$F(size);
  let middle = m_funnel_$F(w.y, w.z, skip);
  let part = m * middle;
  let low = part + m_high_product_$F(m, m_funnel_$F(w.z, w.w, skip));
  let high = m * m_funnel_$F(w.x, w.y, skip) + m_high_product_$F(m, middle) + $U(low < part);
  let fraction = m_funnel_$F(high, low, 2u);
  let negative = fraction >> $TOP;
  let flip = $U() - negative;
  let zeros = m_zeros_$F(fraction ^ flip);
  let product = m_high_product_$F(m_funnel_$F(fraction ^ flip, (low << 2u) ^ flip, zeros), $PI);
  let top = u32(product >> $TOP);
  let significand = ((product >> ($SPARE - 2u + top)) + 1) >> 1u;
  let rest = ($U($BIAS + top - zeros - 2u) << $FRACTION) + significand;
  return vec2((high >> ($TOP - 1u)) + negative, rest | (negative << $TOP));
}
"""


def integer_routines(kind: Scalar) -> str:
    form = Format(kind)
    width, fraction, single = form.width, form.fraction_bits, kind is Scalar.F32
    # The table begins with a word of zeros, for angles too small to have any whole turns to skip.
    origin = form.bias + fraction + 2 - width
    count = (2 * form.bias - origin) // width + 4
    digits = two_over_pi(width * (count - 1))
    squarings = (2 * form.bias // width).bit_length()
    counts = {
        "SQUARINGS": squarings,
        "WIDTH": width,
        "TOP": width - 1,
        "HALF": width // 2,
        "FRACTION": fraction,
        "SPARE": width - 1 - fraction,
        "BIAS": form.bias,
        "ORIGIN": origin,
    }
    zeros = "countLeadingZeros(a)"
    if not single:  # Vulkan counts the bits of 32-bit integers only.
        upper = "countLeadingZeros(u32(a >> 32u))"
        zeros = f"{upper} + select(0u, countLeadingZeros(u32(a)), (a >> 32u) == 0)"
    return form.fill(
        _PARTS + _FMOD + _HUGE_ANGLES,
        ZEROS=zeros,
        SQUARE="\n".join(form.fill(_SQUARE, BIT=bit) for bit in reversed(range(squarings))),
        LOW=form.integer((1 << width // 2) - 1),
        PI=form.integer(round(PI * 2 ** (width - 2))),
        REACH=form.real(2.0 ** REACH["float" if single else "double"]),
        WORDS=", ".join(form.integer(digits >> width * i) for i in reversed(range(count))),
        **{name: f"{number}u" for name, number in counts.items()},
    )
