"""All use of pynvml.

Any call here may block for good, so only expendable processes import this package: the probe's
child, the warm-up, the holder, the monitors and a trial's supervisor.
"""
