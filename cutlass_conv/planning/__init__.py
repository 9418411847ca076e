"""From tensor metadata to a list of launches. Pure Python: nothing is compiled here."""
