"""From a user's function and its arguments to staged code, which is cached."""
