"""What the tests' approval rules name in `when`."""


def over_100(use):
    return use.arguments["amount"] > 100


async def over_1000(use):
    return use.arguments["amount"] > 1000


def broken(use):
    raise KeyError("amount")


def forgetful(use):
    pass


def of_two(use, limit):
    return True
