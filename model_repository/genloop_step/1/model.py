from genloop.triton.step_model import StepModel

TritonPythonModel = StepModel
