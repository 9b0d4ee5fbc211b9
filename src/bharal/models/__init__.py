"""The models that searches return. They predict, print and save without any search code."""
