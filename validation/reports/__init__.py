"""The pages that are drawn from the evidence."""
