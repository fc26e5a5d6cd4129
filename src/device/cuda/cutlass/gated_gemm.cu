// CUTLASS is slow to compile, so only the .cu files of this folder include it.
#include "gated_gemm.hpp"
#include "tessera/kernels/scalar.hpp"

// These come last, since they turn some warnings into errors for all that follows.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace tessera::cuda {
namespace {

namespace epilogue = cutlass::epilogue;
namespace fusion = epilogue::fusion;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Narrow = cutlass::bfloat16_t;
using fusion::Sm90EVT;

constexpr int alignment = 8;

// Two groups of warps take turns, so that one's epilogue runs during the other's products.
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
using EpilogueSchedule = epilogue::TmaWarpSpecialized;

template <class Formula>
struct Elementwise {
  template <class Values>
  struct Function {
    template <class... Inputs>
    CUTLASS_DEVICE Values operator()(const Inputs&... inputs) const {
      Values results;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Values::kElements; ++i) results[i] = Formula::of(inputs[i]...);
      return results;
    }
  };
  using Node = fusion::Sm90Compute<Function, Narrow, float, cutlass::FloatRoundStyle::round_to_nearest>;
};

template <class Formula, class... Inputs>
using Compute = Sm90EVT<typename Elementwise<Formula>::Node, Inputs...>;

struct Same {
  CUTLASS_DEVICE static float of(float x) { return x; }
};
struct Gated {
  CUTLASS_DEVICE static float of(float gate, float up) { return scalar::swiglu(gate, up); }
};
struct ValueGradient {
  CUTLASS_DEVICE static float of(float gate, float dy) { return scalar::swiglu_gradient(gate, 0, dy).up; }
};
// A tree has one root, so the store of the other gradient hangs from this one.
struct GateGradient {
  CUTLASS_DEVICE static float of(float gate, float up, float dy, float /*stored*/) {
    return scalar::swiglu_gradient(gate, up, dy).gate;
  }
};

using Layouts = epilogue::collective::detail::EpilogueDescriptor<Tile, epilogue::collective::EpilogueTileAuto, Narrow,
                                                                 Narrow, EpilogueSchedule>;
using Loaded = epilogue::collective::detail::AuxLoadDescriptor<Layouts, RowMajor, Narrow>;
using Stored = epilogue::collective::detail::AuxStoreDescriptor<Layouts, RowMajor, Narrow>;
using Load = fusion::Sm90AuxLoad<Loaded::Stages, Loaded::EpilogueTile, Narrow, Loaded::Stride, Loaded::SmemLayoutAtom,
                                 Loaded::CopyOpS2R>;
using Store =
    fusion::Sm90AuxStore<Stored::Stages, Stored::EpilogueTile, Narrow, cutlass::FloatRoundStyle::round_to_nearest,
                         Stored::Stride, Stored::SmemLayoutAtom, Stored::CopyOpR2S>;

// The sum is rounded first, as separate kernels would find it.
using Sum = Compute<Same, fusion::Sm90AccFetch>;
using Gate = fusion::Sm90SrcFetch<Narrow>;
using ForwardTree = Compute<Gated, Gate, Sm90EVT<Store, Sum>>;
using BackwardTree = Compute<GateGradient, Gate, Load, Sum, Sm90EVT<Store, Compute<ValueGradient, Gate, Sum>>>;

template <class Tree, class WeightLayout>
struct Product {
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float,
      float, Narrow, RowMajor, alignment, Narrow, RowMajor, alignment, EpilogueSchedule, Tree>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
  using MainLoop =
      typename cutlass::gemm::collective::CollectiveBuilder<cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Narrow,
                                                            RowMajor, alignment, Narrow, WeightLayout, alignment, float,
                                                            Tile, Cluster, Stages, MainSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
};

Narrow* narrow(BFloat16* data) { return reinterpret_cast<Narrow*>(data); }

auto rows_apart(int64_t pitch) { return cute::make_stride(pitch, cute::_1{}, int64_t{0}); }

template <class Tree, class WeightLayout, class WeightStride>
bool queue(const GatedGemm& p, const typename Tree::Arguments& tree, WeightStride weights, int multiprocessors,
           cudaStream_t stream) {
  using Device = typename Product<Tree, WeightLayout>::Device;
  typename Device::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {static_cast<int>(p.m), static_cast<int>(p.n), static_cast<int>(p.k), 1},
      {narrow(p.a), rows_apart(p.k), narrow(p.b), weights},
      {tree, narrow(p.both), rows_apart(2 * p.n), narrow(p.out), rows_apart(p.backward ? 2 * p.n : p.n)}};
  arguments.hw_info.sm_count = multiprocessors;
  arguments.scheduler.max_swizzle_size = 8;
  if (Device::can_implement(arguments) != cutlass::Status::kSuccess) return false;
  if (Device().run(arguments, nullptr, stream) != cutlass::Status::kSuccess)
    check(cudaErrorLaunchFailure, "launching a GEMM with SwiGLU");
  return true;
}

}  // namespace

bool queue_gated_gemm(const GatedGemm& p, int multiprocessors, cudaStream_t stream) {
  if (std::max({p.m, p.n, p.k}) > INT32_MAX) return false;
  const auto both = rows_apart(2 * p.n);
  if (!p.backward) {
    const Store::Arguments values{narrow(p.both + p.n), both};
    return queue<ForwardTree, ColumnMajor>(p, {{}, {{}, values}, {}}, rows_apart(p.k), multiprocessors, stream);
  }
  const Load::Arguments values{narrow(p.both + p.n), Narrow(), both};
  const Store::Arguments gradients{narrow(p.out + p.n), both};
  return queue<BackwardTree, RowMajor>(p, {{}, values, {}, {{}, gradients}, {}},
                                       cute::make_stride(cute::_1{}, p.n, int64_t{0}), multiprocessors, stream);
}

}  // namespace tessera::cuda
