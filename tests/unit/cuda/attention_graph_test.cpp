// Built only with cudnn-frontend. It loads cuDNN, but needs no GPU.
#include "device/cuda/attention/attention_graph.hpp"

#include "catch.hpp"

namespace tessera::cuda {

TEST_CASE("cuDNN accepts the attention graphs", "[cuda]") {
  const kernels::AttentionShape gpt2{32, 1024, 12, 12, 64, DType::bf16};
  const kernels::AttentionShape qwen{16, 2048, 12, 2, 128, DType::bf16};
  const kernels::AttentionShape awkward{3, 17, 6, 2, 8, DType::bf16};
  for (const AttentionSlice& slice : {AttentionSlice{gpt2, 32, 12}, {qwen, 4, 2}, {qwen, 1, 1}, {awkward, 3, 2}}) {
    for (const int capability : {80, 90}) {
      CAPTURE(slice.whole.head_width, slice.samples, capability);
      CHECK(validate_attention_graph({slice, false, true, capability}) == std::string());
      CHECK(validate_attention_graph({slice, true, true, capability}) == std::string());
      CHECK(validate_attention_graph({slice, true, false, capability}) == std::string());
    }
  }
}

TEST_CASE("cuDNN accepts ragged graphs on Hopper, with windows, and graphs that are not causal", "[cuda]") {
  const kernels::AttentionShape llama{2, 4096, 32, 8, 128, DType::bf16};
  for (const bool backward : {false, true}) {
    for (const LengthClass& documents : length_classes(llama.sequence)) {
      CAPTURE(backward, documents.longest);
      CHECK(validate_attention_graph({{llama, 2, 8, documents}, backward, true, 90}) == std::string());
      CHECK(validate_attention_graph({{llama, 1, 2, documents}, backward, true, 90, {.window = 512}}) == std::string());
    }
    CHECK(validate_attention_graph({{llama, 2, 8}, backward, true, 90, {.window = 512}}) == std::string());
    CHECK(validate_attention_graph({{llama, 2, 8}, backward, true, 90, {.causal = false, .scale = 1}}) ==
          std::string());
  }
  CHECK(validate_attention_graph({{llama, 2, 8, length_classes(4096).back()}, true, true, 80}).find("SM8X") !=
        std::string::npos);
}

TEST_CASE("cuDNN's validation rejects a head that is too wide for the card", "[cuda]") {
  const AttentionSlice wide{{2, 128, 2, 2, 256, DType::bf16}, 2, 2};
  CHECK(validate_attention_graph({wide, true, true, 90}) == std::string());
  CHECK(validate_attention_graph({wide, true, true, 80}).find("128") != std::string::npos);
}

}  // namespace tessera::cuda
