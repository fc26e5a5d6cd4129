#include "two_stage_job.hpp"

namespace tessera::test::two_stage {
namespace {

using namespace kernels;
constexpr DType f32 = DType::f32;
constexpr int64_t size = activation_bytes, count = size / 4;

Routine forward_routine() {
  namespace s = forward;
  return {"forward",
          {{"weights", weight_bytes},
           {"x", size},
           {"y", size},
           {"frame", 2 * size},
           {"scratch", size},
           {"saved", size, at(s::frame)},
           {"hidden", size, at(s::frame, size)},
           {"workspace", size, at(s::scratch)},
           {"activated", size, at(s::scratch)}},
          {Convert{count, f32, f32, at(s::x), at(s::saved)},
           Matmul{4,
                  16,
                  16,
                  false,
                  true,
                  false,
                  f32,
                  f32,
                  at(s::saved),
                  at(s::weights),
                  {},
                  at(s::hidden),
                  {at(s::workspace), size}},
           Activate{ActivationFunction::gelu_tanh, count, f32, at(s::hidden), at(s::activated)},
           Add{count, f32, f32, at(s::activated), at(s::x), at(s::y)}}};
}

Routine backward_routine() {
  namespace s = backward;
  return {"backward",
          {{"weights", weight_bytes},
           {"gradient", weight_bytes},
           {"dy", size},
           {"dx", size},
           {"frame", 2 * size},
           {"scratch", size},
           {"saved", size, at(s::frame)},
           {"hidden", size, at(s::frame, size)},
           {"dhidden", size, at(s::scratch)}},
          {ActivateBackward{ActivationFunction::gelu_tanh, count, f32, at(s::hidden), at(s::dy), at(s::dhidden)},
           Matmul{16, 16, 4, true, false, true, f32, f32, at(s::dhidden), at(s::saved), {}, at(s::gradient)},
           Matmul{4,
                  16,
                  16,
                  false,
                  false,
                  false,
                  f32,
                  f32,
                  at(s::dhidden),
                  at(s::weights),
                  {},
                  at(s::dx),
                  {at(s::saved), size}},
           Add{count, f32, f32, at(s::dx), at(s::dy), at(s::dx)}}};
}

class Stage {
 public:
  explicit Stage(int section) : section_(section) {
    program.routines = {forward_routine(), backward_routine()};
    add_buffers();
    add(compute_stream, Launch{Zero{weight_bytes, at(gradient)}});
    fetch(weights);
    for (const int microbatch : {0, 1}) run_forward(microbatch);
    order(compute_stream, to_device_stream);
    fetch(weights_again);
    for (const int microbatch : {0, 1}) run_backward(microbatch);
    order(compute_stream, communicator_stream(replicas));
    add(communicator_stream(replicas),
        Collective{CollectiveKind::all_reduce, replicas, f32, weight_bytes / 4, at(gradient), at(gradient)});
    order(communicator_stream(replicas), to_host_stream);
    add(to_host_stream, Copy{at(gradient), at(host_gradient), weight_bytes});
  }

  Program program;

 private:
  void add_buffer(const std::string& name, int64_t bytes, bool persistent = false, Pool pool = Pool::device) {
    int64_t& end = pool == Pool::device ? program.device_bytes : program.host_bytes;
    program.buffers.push_back({name, pool, bytes, persistent, end});
    end += bytes;
  }

  void add_buffers() {
    add_buffer("master", weight_bytes, true, Pool::host);
    add_buffer("host_gradient", weight_bytes, true, Pool::host);
    add_buffer("data", 2 * size, true);
    add_buffer("weights", weight_bytes);
    program.device_bytes -= weight_bytes;
    add_buffer("weights_again", weight_bytes);
    add_buffer("gradient", weight_bytes);
    add_buffer("scratch", size);
    for (const std::string name : {"frame", "x", "y", "dx", "dy"}) {
      for (const char* microbatch : {"0", "1"}) add_buffer(name + microbatch, name == "frame" ? 2 * size : size);
    }
  }

  void add(Stream stream, decltype(Instruction::operation) operation) {
    program.instructions.push_back({stream, std::move(operation)});
  }

  // Events are reused, as lowering would.
  void order(Stream first, Stream then) {
    program.events = 2;
    add(first, Record{then % 2});
    add(then, Wait{then % 2});
  }

  void fetch(int32_t buffer) {
    add(to_device_stream, Copy{at(master), at(buffer), weight_bytes});
    order(to_device_stream, compute_stream);
  }

  void pass(bool send, int32_t buffer) {
    if (send) order(compute_stream, communicator_stream(pipeline));
    add(communicator_stream(pipeline), Exchange{pipeline, {{send, 1 - section_, at(buffer), size}}});
    if (!send) order(communicator_stream(pipeline), compute_stream);
  }

  void call(int routine, std::vector<Ref> bindings, const std::vector<Work>& performs) {
    program.work.insert(program.work.end(), performs.begin(), performs.end());
    add(compute_stream, Call{routine, std::move(bindings), performs});
  }

  void run_forward(int m) {
    if (section_ == 1) pass(false, x + m);
    call(0, {at(weights), section_ == 0 ? at(data, m * size) : at(x + m), at(y + m), at(frame + m), at(scratch)},
         {{Pass::forward, section_, m}});
    if (section_ == 0) pass(true, y + m);
  }

  void run_backward(int m) {
    if (section_ == 0) pass(false, dy + m);
    call(1,
         {at(weights_again), at(gradient), at(section_ == 0 ? dy + m : y + m), at(dx + m), at(frame + m), at(scratch)},
         {{Pass::input_gradient, section_, m}, {Pass::weight_gradient, section_, m}});
    if (section_ == 1) pass(true, dx + m);
  }

  int section_;
};

}  // namespace

JobProgram job(int replica_count) {
  JobProgram job{{Stage(0).program, Stage(1).program}, {}, {{"pipeline", {}}, {"replicas", {{}, {}}}}};
  for (int rank = 0; rank < 2 * replica_count; ++rank) {
    job.program_of_rank.push_back(rank % 2);
    job.communicators[replicas].groups[rank % 2].push_back(rank);
    if (rank % 2 == 0) job.communicators[pipeline].groups.push_back({rank, rank + 1});
  }
  return job;
}

}  // namespace tessera::test::two_stage
