// Arithmetic: each of torch's CUDA operators is replaced by its CPU kernel, run in stream order on the same memory.
// The runtime loads this when CUDA is initialized, so a script needs no import.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "fakegpu.h"

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;
using Tensors = std::vector<Tensor>;

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(mapped(each, change));
  return list;
}

void collect(const IValue& value, Tensors& found) {
  mapped(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
}

// Like a kernel's argument, it does not keep the memory alive.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// The tensors whose shape the operator chooses: its out= arguments, then its new results.
Tensors outputs(const c10::FunctionSchema& schema, const Stack& arguments, const Stack& results) {
  Tensors found;
  for (size_t at = 0; at < arguments.size(); at++)
    if (schema.arguments()[at].is_out()) collect(arguments[at], found);
  for (size_t at = 0; at < results.size(); at++)
    if (!schema.returns()[at].alias_info()) collect(results[at], found);
  return found;
}

void store(const Tensors& targets, const Tensors& values) {
  for (size_t at = 0; at < targets.size(); at++)
    if (targets[at].data_ptr() != values[at].data_ptr()) targets[at].copy_(values[at]);
}

// Replaces the out= arguments by tensors that can be resized. A rehearsal changes no memory of the device's.
Stack compute(const OperatorHandle& op, Stack& arguments, bool rehearsal) {
  for (size_t at = 0; at < arguments.size(); at++)
    if (rehearsal || op.schema().arguments()[at].is_out())
      arguments[at] = mapped(arguments[at], [](const Tensor& tensor) {
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
      });
  Stack results = arguments;
  op.callBoxed(results);
  return results;
}

struct Plain {  // no autograd, autocast or Python modes for the CPU kernels
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below;
};

void later(cudaStream_t stream, std::function<void()> kernel) {
  fakegpu::enqueue(stream, [kernel = std::move(kernel)] {
    try {
      Plain plain;
      kernel();
    } catch (const std::exception& error) {
      fprintf(stderr, "fakegpu: a kernel failed: %.300s\n", error.what());
      fakegpu::poison(cudaErrorAssert);
    }
  });
}

bool needs_values(const OperatorHandle& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// On an idle stream the operator simply runs. On a busy one the CPU must run ahead, so the operator is rehearsed on
// stale values to learn its shapes, and then queued.
void emulate(const OperatorHandle& op, Stack* stack) {
  Plain plain;
  const auto& schema = op.schema();
  Stack given = torch::jit::pop(*stack, schema.arguments().size()), host;
  c10::Device device(at::kCUDA, c10::cuda::current_device());
  Tensors inputs;
  for (const IValue& each : given) {
    collect(each, inputs);
    if (each.isDevice() && each.toDevice().has_index()) device = each.toDevice();
    host.push_back(each.isDevice()      ? IValue(c10::Device(at::kCPU))
                   : each.isGenerator() ? IValue()
                                        : mapped(each, on_host));
  }
  for (const Tensor& each : inputs)
    if (each.is_cuda()) device = each.device();
  c10::cuda::CUDAGuard guard(device);
  auto stream = c10::cuda::getCurrentCUDAStream();

  if (double delay = fakegpu::fault().number("slow-kernels", 0)) later(stream, [=] { fakegpu::nap(delay); });

  Stack used = host, results;
  bool queued = !needs_values(op) && !fakegpu::idle(stream);
  if (queued) try {
      results = compute(op, used, true);
    } catch (const c10::Error&) {  // stale values can be out of range
      queued = false, used = host;
    }
  if (!queued) {
    stream.synchronize();
    results = compute(op, used, false);
  }

  Stack returned;
  for (size_t at = 0; at < results.size(); at++) {
    const auto* alias = schema.returns()[at].alias_info();
    auto same = [&](const c10::Argument& each) { return each.alias_info() && *each.alias_info() == *alias; };
    auto like = [&](const Tensor& each) {
      return at::empty_strided(each.sizes(), each.strides(), each.options().device(device));
    };
    returned.push_back(alias ? given[std::ranges::find_if(schema.arguments(), same) - schema.arguments().begin()]
                             : mapped(results[at], like));
  }
  Tensors values = outputs(schema, used, results), targets = outputs(schema, given, returned);
  for (size_t at = 0; at < targets.size(); at++) {
    if (targets[at].sizes() != values[at].sizes()) targets[at].resize_(values[at].sizes());
    if (targets[at].is_cuda()) targets[at] = on_host(targets[at]);
  }
  if (!queued)
    store(targets, values);
  else
    later(stream, [op, host, targets]() mutable {
      Stack results = compute(op, host, false);
      store(targets, outputs(op.schema(), host, results));
    });
  stack->insert(stack->end(), returned.begin(), returned.end());
}

// Between devices, torch's own code comes down to cudaMemcpyAsync and copies within one.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.device() != from.device()) return at::native::copy_(to, from, non_blocking);
  c10::cuda::CUDAGuard guard(to.device());
  later(c10::cuda::getCurrentCUDAStream(), [to = on_host(to), from = on_host(from.expand_as(to))] { to.copy_(from); });
  return to;
}

bool computes(const OperatorHandle& op) {
  static const std::set<std::string> real = {
      "aten::empty",         "aten::empty_strided",       "aten::resize_", "aten::set_", "aten::is_set_to",
      "aten::record_stream", "aten::_local_scalar_dense", "aten::copy_"};
  auto is_view = [](const c10::Argument& each) { return each.alias_info() && !is_written(each); };
  return op.hasSchema() && op.schema().name().starts_with("aten::") && !real.contains(op.schema().name()) &&
         op.hasKernelForDispatchKey(DispatchKey::CUDA) && op.hasComputedKernelForDispatchKey(DispatchKey::CPU) &&
         std::ranges::none_of(op.schema().returns(), is_view);
}

[[gnu::constructor]] void install() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;  // of overriding kernels
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames())
    if (computes(*dispatcher.findOp(name)))
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<emulate>());
  library->impl("copy_", copy);
}

}  // namespace
