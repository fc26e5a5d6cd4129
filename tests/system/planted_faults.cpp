// Preloaded into a job, this plants the fault that FAULT names, on the rank FAULTY_RANK or else on all.
#include <dlfcn.h>
#include <mpi.h>
#include <oneapi/dnnl/dnnl.h>

#include <cstdlib>
#include <cstring>
#include <vector>

static bool planted(const char* fault) {
  const char *chosen = std::getenv("FAULT"), *rank = std::getenv("FAULTY_RANK");
  return chosen != nullptr && std::strcmp(chosen, fault) == 0 &&
         (rank == nullptr || std::strcmp(rank, std::getenv("OMPI_COMM_WORLD_RANK")) == 0);
}

// The part that another rank should add is lost.
extern "C" int MPI_Sendrecv(const void* in, int in_count, MPI_Datatype in_type, int receiver, int in_tag, void* out,
                            int count, MPI_Datatype type, int sender, int tag, MPI_Comm group, MPI_Status* status) {
  const int result =
      PMPI_Sendrecv(in, in_count, in_type, receiver, in_tag, out, count, type, sender, tag, group, status);
  if (planted("lost reduction")) std::memset(out, 0, count);
  return result;
}

// Each rank keeps its own sums of a norm.
extern "C" int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group) {
  const bool lost = planted("lost sum") && type == MPI_DOUBLE && op == MPI_SUM && count >= 12 && count % 3 == 0;
  return PMPI_Allreduce(in, out, count, type, op, lost ? MPI_COMM_SELF : group);
}

// The lowest bit of a message's first value, or all of it.
extern "C" int MPI_Issend(const void* data, int count, MPI_Datatype type, int receiver, int tag, MPI_Comm group,
                          MPI_Request* request) {
  const bool lost = planted("lost message");
  if (!(lost || planted("flipped bit")) || type != MPI_BYTE)
    return PMPI_Issend(data, count, type, receiver, tag, group, request);
  static std::vector<std::vector<char>> copies;
  const auto* bytes = static_cast<const char*>(data);
  copies.emplace_back(bytes, bytes + count).front() ^= 1;
  if (lost) copies.back().assign(count, 0);
  return PMPI_Issend(copies.back().data(), count, type, receiver, tag, group, request);
}

// oneDNN's pooling leaves its result unwritten.
extern "C" dnnl_status_t dnnl_primitive_execute(const_dnnl_primitive_t primitive, dnnl_stream_t stream, int nargs,
                                                const dnnl_exec_arg_t* args) {
  static const auto real =
      reinterpret_cast<decltype(&dnnl_primitive_execute)>(dlsym(RTLD_NEXT, "dnnl_primitive_execute"));
  const_dnnl_primitive_desc_t description = nullptr;
  dnnl_primitive_kind_t kind{};
  dnnl_primitive_get_primitive_desc(primitive, &description);
  dnnl_primitive_desc_query(description, dnnl_query_primitive_kind, 0, &kind);
  const bool skipped = planted("library") && kind != dnnl_reorder;
  return skipped ? dnnl_success : real(primitive, stream, nargs, args);
}
