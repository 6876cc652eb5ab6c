from genloop.triton.generation_model import GenerationModel

TritonPythonModel = GenerationModel
