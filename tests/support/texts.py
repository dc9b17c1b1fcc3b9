"""Texts for property tests."""

from hypothesis import strategies as st

_FRAMES = ["{}", "Keep it at {} °C.", "温度保持在{}度。", "Хранить при {} градусах", "अधिकतम {} है।", "x = {}"]
_DIGITS = ["0123456789", "٠١٢٣٤٥٦٧٨٩", "".join(map(chr, range(0xFF10, 0xFF1A)))]


@st.composite
def texts_that_differ_in_a_number(draw):
    """Two texts that are the same but for the sign of their number, or for one of its digits."""
    frame, digits, mark = (draw(st.sampled_from(each)) for each in (_FRAMES, _DIGITS, ["", ".", ","]))
    minus = draw(st.sampled_from(["-", "\u2212"]))
    places = draw(st.lists(st.integers(1, 9), min_size=2, max_size=5))
    sign, other_places = draw(st.sampled_from(["", "+", minus])), list(places)
    if draw(st.booleans()):
        other_sign = draw(st.sampled_from(["", "+"])) if sign == minus else minus
    else:
        place = draw(st.integers(0, len(places) - 1))
        other_sign, other_places[place] = sign, places[place] % 9 + 1

    def written(sign, places):
        first, *rest = (digits[place] for place in places)
        return frame.format(sign + first + mark + "".join(rest))

    return written(sign, places), written(other_sign, other_places)
