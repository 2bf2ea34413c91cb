from pathlib import Path

import pytest

from relalg.backends.elementary import coefficients, fit


@pytest.mark.slow
def test_coefficients_are_what_the_fit_gives(capsys):
    fit.main()
    assert capsys.readouterr().out == Path(coefficients.__file__).read_text(encoding="utf-8")
