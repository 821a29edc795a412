"""References, inputs and checks that the tests share."""
