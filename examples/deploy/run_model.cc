// Runs a compiled ONNX file on ONNX Runtime's C++ API. One line differs from a program for any other file.
//
//   c++ -std=c++17 run_model.cc -I$PREFIX/include/onnxruntime/core/session -L$PREFIX/lib -Wl,-rpath,$PREFIX/lib
//   -lonnxruntime
//   ./a.out libblocksparse_onnxruntime.so fast.onnx input.f32 output.f32 1 3 224 224
//
// The input and the output are raw float32, as NumPy's `tofile` writes them.
#include <onnxruntime_cxx_api.h>

#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 6) throw std::runtime_error("usage: run_model LIBRARY MODEL INPUT OUTPUT SIZE...");
  std::vector<int64_t> shape;
  for (int i = 5; i < argc; ++i) shape.push_back(std::stoll(argv[i]));

  const Ort::Env environment(ORT_LOGGING_LEVEL_WARNING, "run_model");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(argv[1]);  // that line
  Ort::Session session(environment, argv[2], options);

  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  const auto bytes = [](const Ort::Value& tensor) {
    return tensor.GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float);
  };
  std::ifstream source(argv[3], std::ios::binary);
  if (!source.read(input.GetTensorMutableData<char>(), bytes(input)) || source.peek() != EOF) {
    throw std::runtime_error(std::string(argv[3]) + " must hold " + std::to_string(bytes(input)) + " bytes");
  }

  const std::string input_name = session.GetInputNameAllocated(0, allocator).get();
  const std::string output_name = session.GetOutputNameAllocated(0, allocator).get();
  const char *input_names[] = {input_name.c_str()}, *output_names[] = {output_name.c_str()};
  const std::vector<Ort::Value> outputs = session.Run(Ort::RunOptions(), input_names, &input, 1, output_names, 1);

  if (!std::ofstream(argv[4], std::ios::binary).write(outputs[0].GetTensorData<char>(), bytes(outputs[0])).flush()) {
    throw std::runtime_error(std::string("cannot write ") + argv[4]);
  }
  std::cout << output_name << " has shape";
  for (const int64_t size : outputs[0].GetTensorTypeAndShapeInfo().GetShape()) std::cout << ' ' << size;
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
