"""`samestep run`: runs a script that knows nothing of samestep on any backend.

`launching.run_script` takes a `ScriptJob`, and gives a `ScriptResult`. In each of its processes,
`execution` installs the patches of `table`, and has `interpreter` run the script. The other
modules hold those patches' handlers, which share a `ScriptRun`.
"""
