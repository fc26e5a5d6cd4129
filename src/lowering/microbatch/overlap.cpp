#include <utility>

#include "kernel_list.hpp"

namespace tessera::lowering {
namespace {

using kernels::Matmul;

// Streams wait for whole values, so each chunk that passes between a product and a collective is a value of its own.
class ChunkWriter {
 public:
  ChunkWriter(KernelList& list, const Item& place, const Matmul& product, const Communication& both, const Plan& plan)
      : list_(list),
        place_(place),
        product_(product),
        both_(both),
        chunks_(plan.tensor_chunks),
        parts_(both.collective.kind == CollectiveKind::all_reduce ? 1 : plan.mesh.size(both.axes)) {}

  bool divides() const {
    return product_.dense() && !product_.a_transposed && !product_.accumulate && !product_.targets &&
           product_.m % (chunks_ * parts_) == 0;
  }

  void gather_then_multiply() {
    std::vector<Ref> gathered;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      gathered.push_back(value(product_.a, both_.out_bytes / chunks_));
      communicate(both_.collective.in.advanced(chunk * both_.in_bytes / chunks_), gathered.back());
    }
    const int64_t bytes = product_.m * product_.n * size_of(product_.out_type);
    const Ref results = value(product_.c, bytes);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk)
      multiply(gathered[chunk], results.advanced(chunk * bytes / chunks_));
    regroup(results, product_.c, bytes, false);
  }

  void multiply_then_reduce() {
    const int64_t bytes = product_.m * product_.k * size_of(product_.in_type);
    const Ref rows = parts_ > 1 ? value(product_.a, bytes) : product_.a;
    if (parts_ > 1) regroup(product_.a, rows, bytes, true);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const Ref partial = value(product_.c, both_.in_bytes / chunks_);
      multiply(rows.advanced(chunk * bytes / chunks_), partial);
      communicate(partial, both_.collective.out.advanced(chunk * both_.out_bytes / chunks_));
    }
  }

 private:
  Ref value(const Ref& like, int64_t bytes) {
    return list_.add_value({list_.values[like.slot].name + " in chunks", place_.section, bytes});
  }
  void append(const std::variant<Kernel, Communication, Transfer>& operation) {
    list_.items.push_back({operation, place_.section, place_.pass, place_.node});
  }

  void multiply(Ref a, Ref c) {
    Matmul part = product_;
    part.m /= chunks_;
    part.a = a;
    part.c = c;
    append(part);
  }

  void communicate(Ref in, Ref out) {
    const Collective& whole = both_.collective;
    append(Communication{{whole.kind, 0, whole.type, whole.count / chunks_, in, out},
                         both_.axes,
                         both_.in_bytes / chunks_,
                         both_.out_bytes / chunks_});
  }

  // A chunk has some of every rank's tokens.
  void regroup(Ref in, Ref out, int64_t bytes, bool to_chunks) {
    append(kernels::Regroup{
        .shape = {parts_, chunks_, {bytes / parts_ / chunks_}}, .to_parts = to_chunks, .in = in, .out = out});
  }

  KernelList& list_;
  const Item& place_;
  const Matmul& product_;
  const Communication& both_;
  int64_t chunks_, parts_;
};

// Appends what replaces the two items, if anything does.
bool write_in_chunks(KernelList& list, const Item& first, const Item& second, const std::vector<Uses>& uses,
                     const Plan& plan) {
  const bool gathers = first.kernel() == nullptr;
  const auto* both = std::get_if<Communication>(&(gathers ? first : second).operation);
  const Kernel* kernel = (gathers ? second : first).kernel();
  std::optional<Matmul> product;
  if (const auto* plain = std::get_if<Matmul>(kernel)) product = *plain;
  // Chunks are put in order before the epilogue, which therefore runs apart.
  const auto* fused = std::get_if<kernels::FusedMatmul>(kernel);
  if (gathers && fused != nullptr && fused->keeps_product()) product = fused->product();
  if (both == nullptr || !product || second.pass != Pass::forward || first.section != second.section) return false;
  const Collective& collective = both->collective;
  const bool fits = gathers ? collective.kind == CollectiveKind::all_gather && collective.out == product->a
                            : is_reduction(collective.kind) && collective.in == product->c;
  ChunkWriter writer(list, second, *product, *both, plan);
  if (!fits || uses[(gathers ? product->a : product->c).slot].count != 2 || !writer.divides()) return false;
  gathers ? writer.gather_then_multiply() : writer.multiply_then_reduce();
  if (fused != nullptr)
    fused->finish([&](const Kernel& rest) { list.items.push_back({rest, second.section, second.pass, second.node}); });
  return true;
}

}  // namespace

void overlap_in_chunks(KernelList& list, const Plan& plan) {
  if (plan.tensor_chunks == 1) return;
  const std::vector<Uses> uses = uses_of(list);
  const std::vector<Item> items = std::exchange(list.items, {});
  for (size_t index = 0; index < items.size(); ++index) {
    if (index + 1 < items.size() && write_in_chunks(list, items[index], items[index + 1], uses, plan)) {
      ++index;
    } else {
      list.items.push_back(items[index]);
    }
  }
}

}  // namespace tessera::lowering
