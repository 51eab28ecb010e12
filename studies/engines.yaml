# PyTorch, ONNX Runtime and TensorRT on one GPU. It needs onnxruntime-gpu and TensorRT.
# Neither TensorRT nor ONNX Runtime's CUDA provider has ever been run by ddlbench's own tests.
phase: inference
implementations: [pytorch, onnxruntime, tensorrt]
models: [resnet50, mobilenetv2]
datasets: imagenet
synthetic: true
device: cuda
batch_size: [1, 32]
precision: [fp32, fp16, int8]
exclude:
  - {implementation: pytorch, precision: int8}
  - {implementation: onnxruntime, precision: [fp16, int8]}
steps: 2000  # A small batch takes a GPU only about a millisecond.
