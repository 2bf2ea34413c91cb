medit_codes: dict[int, tuple[str, str, str]]
