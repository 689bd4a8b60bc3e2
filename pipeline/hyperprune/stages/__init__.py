"""One module for each rule. What only one family needs is imported when it is used, so jobs start sooner."""
