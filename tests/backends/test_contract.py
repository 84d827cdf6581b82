from contract import Contract


class TestExecutors(Contract):
    options = {"trace": True}


class TestAutograd(Contract):
    options = {"trace": False}
