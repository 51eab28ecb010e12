# PyTorch against ONNX Runtime in fp32 and int8, in a few minutes on 2 cores.
# Its weights are random. For accuracy beside latency, train them first:
#   ddlbench run engines-light --out results/trained --set phase=training implementations=pytorch \
#     precision=fp32 epochs=3 repeats=1 save_weights=true
#   ddlbench run engines-light --out results/engines --set weights=results/trained
phase: inference
implementations: [pytorch, onnxruntime]
models: lenet
datasets: mnist-5k
device: cpu
batch_size: 64
precision: [fp32, int8]
exclude: [{implementation: pytorch, precision: int8}]
steps: 4000
repeats: 3
