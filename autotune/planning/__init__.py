"""`autotune plan`: what a saved run says about another machine or another step."""
