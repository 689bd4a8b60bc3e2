"""Search methods: from a space, data and a budget to a structure."""
