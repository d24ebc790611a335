"""A2A carries every number as a double. A whole number that is too large for one travels as a string."""

from pydantic import JsonValue

LARGEST_EXACT = 2**53


def quote_large_numbers(value: JsonValue) -> JsonValue:
    match value:
        case dict():
            return {key: quote_large_numbers(item) for key, item in value.items()}
        case list():
            return [quote_large_numbers(item) for item in value]
        case int() if abs(value) > LARGEST_EXACT:
            return str(value)
        case _:
            return value


def is_exact(value: JsonValue) -> bool:
    """False if a number in it may have been rounded on its way here."""
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) < LARGEST_EXACT
