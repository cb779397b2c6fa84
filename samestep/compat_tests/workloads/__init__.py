"""What the suite and the commands train: the digits, a model zoo and each optimizer's recipe."""
