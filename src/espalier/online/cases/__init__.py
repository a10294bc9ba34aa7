"""The default rule: a frozen sentence encoder, a prototype for each action, and the nearest stored cases."""
