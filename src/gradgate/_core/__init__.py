"""What every framework shares: norms, names, the rule engine, reports, windows and skips."""
