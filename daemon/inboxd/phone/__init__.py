"""The person's phone, through an ntfy server: alerts go out, and taps and typed lines come back.

`pairing` has the secret topic, `alerts` says what is shown, `ntfy` speaks to the server, `deeds`
does what the person asks, and `run` keeps them going.
"""
