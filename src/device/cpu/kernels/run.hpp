#pragma once

#include "tessera/kernels/kernel.hpp"

// Each runs to its end on the calling thread's OpenMP team, whose size is the one that the workspace was granted for.
namespace tessera::cpu {

void run(const kernels::Zero& k);
void run(const kernels::Convert& k);
void run(const kernels::Add& k);
void run(const kernels::AddRow& k);
void run(const kernels::Gelu& k);
void run(const kernels::GeluBackward& k);
void run(const kernels::SwiGlu& k);
void run(const kernels::SwiGluBackward& k);
void run(const kernels::Dropout& k);
void run(const kernels::Rope& k);
// Whether the product runs with AVX512-BF16. Other bf16 factors are widened.
bool takes_pairs(const kernels::Matmul& k);
void run(const kernels::Matmul& k);
void run(const kernels::Embed& k);
void run(const kernels::EmbedBackward& k);
void run(const kernels::Norm& k);
void run(const kernels::NormBackward& k);
void run(const kernels::Attention& k);
void run(const kernels::AttentionBackward& k);
void run(const kernels::ColumnSum& k);
void run(const kernels::Sum& k);
void run(const kernels::LogSumExp& k);
void run(const kernels::CrossEntropy& k);
void run(const kernels::OptimizerStep& k);
void run(const kernels::Regroup& k);
void run(const kernels::Slice& k);
void run(const kernels::KeepFirst& k);
void run(const kernels::Activate& k);
void run(const kernels::ActivateBackward& k);
void run(const kernels::AddChannels& k);
void run(const kernels::ChannelSum& k);
void run(const kernels::Softmax& k);
void run(const kernels::SoftmaxBackward& k);
void run(const kernels::SoftmaxCrossEntropy& k);
void run(const kernels::MeanSquaredError& k);
void run(const kernels::GroupNorm& k);
void run(const kernels::GroupNormBackward& k);
void run(const kernels::HeadNorm& k);
void run(const kernels::HeadNormBackward& k);
void run(const kernels::Convolution& k);
void run(const kernels::ConvolutionInputGradient& k);
void run(const kernels::ConvolutionWeightGradient& k);
void run(const kernels::Upsample& k);
void run(const kernels::JoinRows& k);
void run(const kernels::CropRows& k);

}  // namespace tessera::cpu
