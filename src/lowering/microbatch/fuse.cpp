#include "kernel_list.hpp"
#include "tessera/core/overloaded.hpp"

namespace tessera::lowering {
namespace {

// Each rule absorbs `next` into `kept`, the kernel just before it, and says whether it did.
class Fuser {
 public:
  Fuser(const KernelList& list, const Target& target) : uses_(uses_of(list)), target_(target) {
    for (const Item& item : list.items) {
      const auto* weights = std::get_if<kernels::ConvolutionWeightGradient>(item.kernel());
      if (weights != nullptr) convolution_gradients_.insert(weights->dy.slot);
    }
  }

  bool absorb(Item& kept, const Item& next) const {
    return kept.kernel() != nullptr && next.kernel() != nullptr && kept.pass == next.pass &&
           (bias<kernels::Matmul>(kept, next) || bias<kernels::Fp8Matmul>(kept, next) || epilogue(kept, next) ||
            rotation(kept, next) || rotation_gradient(kept, next) || residual_and_norm(kept, next) ||
            residual_gradient(kept, next) || branch_gradient(kept, next) || bias_gradient(kept, next) ||
            convolution_epilogue(kept, next) || channel_bias_gradient(kept, next) || rectified_pooling(kept, next) ||
            batch_norm_epilogue(kept, next));
  }

 private:
  // Whether only these two kernels use the value, so that fusing them removes it.
  bool only_passed_on(const Ref& written, const Ref& read) const {
    return written == read && uses_[written.slot].count == 2;
  }

  template <class Product>
  bool bias(Item& kept, const Item& next) const {
    auto* matmul = std::get_if<Product>(kept.kernel());
    const auto* add = std::get_if<kernels::AddChannels>(next.kernel());
    if (matmul == nullptr || add == nullptr || matmul->bias || matmul->accumulate) return false;
    if (!only_passed_on(matmul->c, add->in) || add->shape.inner != 1 || add->shape.length != matmul->n) return false;
    matmul->bias = add->bias;
    matmul->c = add->out;
    return true;
  }

  // A GPU does this while the product is in registers. A CPU would gain nothing.
  bool epilogue(Item& kept, const Item& next) const {
    using enum kernels::FusedMatmul::Epilogue;
    const auto* p = std::get_if<kernels::Matmul>(kept.kernel());
    if (target_.kind != DeviceKind::cuda || p == nullptr || p->out_type != DType::bf16 || p->accumulate ||
        p->a_transposed || p->targets || !p->dense())
      return false;
    const auto take = [&](kernels::FusedMatmul::Epilogue which, Ref beside, Ref result) {
      kept.operation =
          kernels::FusedMatmul{p->m, p->n, p->k, p->b_transposed, which, p->a, p->b, p->bias, beside, result};
      return true;
    };
    constexpr auto tanh_form = kernels::ActivationFunction::gelu_tanh, silu = kernels::ActivationFunction::silu;
    const Overloaded absorb{
        [&](const kernels::Activate& k) { return k.function == tanh_form && k.x == p->c && take(gelu, k.x, k.y); },
        [&](const kernels::SwiGlu& k) {
          return k.function == silu && k.x == p->c && k.rows == p->m && take(swiglu, k.x, k.y);
        },
        [&](const kernels::ActivateBackward& k) {
          return k.function == tanh_form && only_passed_on(p->c, k.dy) && take(gelu_gradient, k.saved, k.dx);
        },
        [&](const kernels::SwiGluBackward& k) {
          return k.function == silu && only_passed_on(p->c, k.dy) && k.rows == p->m && take(swiglu_gradient, k.x, k.dx);
        },
        [&](const kernels::Add& k) {
          return k.type == DType::f32 && only_passed_on(p->c, k.b) && take(residual, k.a, k.out);
        },
        [](const auto&) { return false; }};
    return kept.section == next.section && std::visit(absorb, *next.kernel());
  }

  bool rotation(Item& kept, const Item& next) const {
    auto* norm = std::get_if<kernels::HeadNorm>(kept.kernel());
    const auto* rope = std::get_if<kernels::Rope>(next.kernel());
    if (norm == nullptr || rope == nullptr || norm->shape != rope->shape || rope->rotation.partial > 0 ||
        !only_passed_on(norm->y, rope->in))
      return false;
    norm->rotation = rope->rotation;
    norm->y = rope->out;
    return true;
  }

  bool rotation_gradient(Item& kept, const Item& next) const {
    const auto* rope = std::get_if<kernels::Rope>(kept.kernel());
    const auto* norm = std::get_if<kernels::HeadNormBackward>(next.kernel());
    if (norm == nullptr || rope == nullptr || norm->shape != rope->shape || rope->rotation.partial > 0 || !norm->dx ||
        !only_passed_on(rope->out, norm->dy))
      return false;
    kernels::HeadNormBackward fused = *norm;
    fused.rotation = rope->rotation;
    fused.dy = rope->in;
    kept.operation = fused;
    return true;
  }

  // Also across blocks: a block's last addition then moves into the next block's first norm.
  static bool residual_and_norm(Item& kept, const Item& next) {
    const auto* add = std::get_if<kernels::Add>(kept.kernel());
    const auto* norm = std::get_if<kernels::Norm>(next.kernel());
    if (add == nullptr || norm == nullptr || norm->branch || norm->x != add->out || add->b_type != norm->type) {
      return false;
    }
    kernels::Norm fused = *norm;
    fused.x = add->a;
    fused.branch = add->b;
    fused.sum = add->out;
    kept = {fused, next.section, next.pass, next.node};
    return true;
  }

  bool residual_gradient(Item& kept, const Item& next) const {
    auto* norm = std::get_if<kernels::NormBackward>(kept.kernel());
    const auto* add = std::get_if<kernels::Add>(next.kernel());
    if (norm == nullptr || add == nullptr || norm->dresidual || norm->dbranch || norm->dx_sums) return false;
    if (!only_passed_on(norm->dx, add->b) || add->type != DType::f32) return false;
    norm->dresidual = add->a;
    norm->dx = add->out;
    return true;
  }

  static bool branch_gradient(Item& kept, const Item& next) {
    auto* norm = std::get_if<kernels::NormBackward>(kept.kernel());
    const auto* convert = std::get_if<kernels::Convert>(next.kernel());
    if (norm == nullptr || convert == nullptr || norm->dbranch) return false;
    if (convert->in != norm->dx || convert->out_type != norm->type) return false;
    norm->dbranch = convert->out;
    return true;
  }

  // The kernel that writes a biased tensor's gradient can sum it on the way. A convolution sums its own, even
  // where its output is a single pixel.
  bool bias_gradient(Item& kept, const Item& next) const {
    const auto* sum = std::get_if<kernels::ChannelSum>(next.kernel());
    if (sum == nullptr || sum->shape.inner != 1 || convolution_gradients_.contains(sum->in.slot)) return false;
    if (auto* gelu = std::get_if<kernels::ActivateBackward>(kept.kernel())) {
      if (gelu->function != kernels::ActivationFunction::gelu_tanh || gelu->dx_sums || sum->in != gelu->dx)
        return false;
      gelu->dx_sums = sum->sums;
      gelu->columns = sum->shape.length;
      return true;
    }
    auto* norm = std::get_if<kernels::NormBackward>(kept.kernel());
    if (norm == nullptr || norm->dx_sums || sum->shape.length != norm->width) return false;
    if (sum->in != norm->dx && sum->in != norm->dbranch) return false;
    norm->dx_sums = sum->sums;
    return true;
  }

  // Fuses a bias, a ReLU or both into the convolution before them.
  bool convolution_epilogue(Item& kept, const Item& next) const {
    auto* convolution = std::get_if<kernels::Convolution>(kept.kernel());
    if (convolution == nullptr || convolution->rectified) return false;
    if (const auto* add = std::get_if<kernels::AddChannels>(next.kernel())) {
      if (convolution->bias || !only_passed_on(convolution->y, add->in) || add->shape != convolution->shape.y())
        return false;
      convolution->bias = add->bias;
      convolution->y = add->out;
      return true;
    }
    return rectify(*convolution, next);
  }

  // Fuses an addition, a ReLU or both into the batch norm before them.
  bool batch_norm_epilogue(Item& kept, const Item& next) const {
    auto* norm = std::get_if<kernels::BatchNorm>(kept.kernel());
    if (norm == nullptr || norm->rectified) return false;
    if (const auto* add = std::get_if<kernels::Add>(next.kernel())) {
      if (norm->residual || !(only_passed_on(norm->y, add->a) || only_passed_on(norm->y, add->b))) return false;
      norm->residual = norm->y == add->a ? add->b : add->a;
      norm->y = add->out;
      return true;
    }
    return rectify(*norm, next);
  }

  template <class K>
  bool rectify(K& kernel, const Item& next) const {
    const auto* relu = std::get_if<kernels::Activate>(next.kernel());
    if (relu == nullptr || relu->function != kernels::ActivationFunction::relu || !only_passed_on(kernel.y, relu->x))
      return false;
    kernel.rectified = true;
    kernel.y = relu->y;
    return true;
  }

  static bool channel_bias_gradient(Item& kept, const Item& next) {
    const auto* sum = std::get_if<kernels::ChannelSum>(kept.kernel());
    const auto* weights = std::get_if<kernels::ConvolutionWeightGradient>(next.kernel());
    if (sum == nullptr || weights == nullptr) return false;
    if (sum->in != weights->dy || sum->shape != weights->shape.y()) return false;
    kernels::ConvolutionWeightGradient fused = *weights;
    fused.dbias = sum->sums;
    kept.operation = fused;
    return true;
  }

  // Across sections too, since the pooling reads the ReLU's output anyway.
  bool rectified_pooling(Item& kept, const Item& next) const {
    auto* pooling = std::get_if<kernels::PoolingBackward>(kept.kernel());
    const auto* relu = std::get_if<kernels::ActivateBackward>(next.kernel());
    if (pooling == nullptr || relu == nullptr || relu->function != kernels::ActivationFunction::relu) return false;
    if (relu->saved != pooling->x || !only_passed_on(pooling->dx, relu->dy)) return false;
    pooling->rectified = true;
    pooling->dx = relu->dx;
    return true;
  }

  std::vector<Uses> uses_;
  Target target_;
  std::set<int> convolution_gradients_;  // The values that are a convolution's dy.
};

}  // namespace

void fuse_kernels(KernelList& list, const std::vector<int>& stage_of, const Target& target) {
  const Fuser fuser(list, target);
  std::vector<Item> fused;
  fused.reserve(list.items.size());
  for (const Item& next : list.items) {
    const bool adjacent = !fused.empty() && stage_of[fused.back().section] == stage_of[next.section];
    if (!adjacent || !fuser.absorb(fused.back(), next)) fused.push_back(next);
  }
  list.items = std::move(fused);
}

}  // namespace tessera::lowering
