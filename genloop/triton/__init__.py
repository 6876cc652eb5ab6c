"""The two Triton models. This package imports only inside Triton's Python backend.

Exported repositories name `generation_model.GenerationModel` and `step_model.StepModel` in their
`model.py`, so those two paths are part of the export format.

The backend fills `triton_python_backend_utils` only after it has imported the model, so nothing
here may use that module at import time.
"""
