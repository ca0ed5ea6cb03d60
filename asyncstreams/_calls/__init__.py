"""Calls to users' code: runners, timeouts, retries, limits, breakers, pools and resources."""
