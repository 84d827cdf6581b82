"""How a Monitor samples each kind of target."""
