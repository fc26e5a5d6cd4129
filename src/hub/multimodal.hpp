#pragma once

#include <array>
#include <filesystem>
#include <string>

#include "stored_weights.hpp"
#include "tessera/checkpoint/checkpoint.hpp"

// A multimodal folder trains as its text model, under a text model's names. Its other tensors wait for the export.
namespace tessera {

// Among a run's model files: how the folder named its tensors, and the file that holds the others.
inline constexpr const char* multimodal_record = "tessera_multimodal.json";
inline constexpr std::array processor_files = {"preprocessor_config.json", "processor_config.json",
                                               "video_preprocessor_config.json"};

// Of a tensor or a module. Any other name stays as it is.
std::string text_model_name(const std::string& name);
// That of the module in transformers' multimodal class, by which PEFT goes.
std::string multimodal_module_name(const std::string& name);

// Whether a folder's tensor is no part of its text model: a vision tower's, or one for multi-token prediction.
bool is_other_tensor(const std::string& stored_name, bool multimodal);
bool is_multimodal_folder(const std::filesystem::path& folder);

// Adds the record and the processors' files, if the folder has other tensors or other names.
void record_multimodal_folder(const std::filesystem::path& folder, ModelFiles& files);
bool is_multimodal_run(const ModelFiles& files);

// Gives the weights their names on disk, and adds the others from beside the checkpoint.
void restore_multimodal_weights(const ModelFiles& files, const std::filesystem::path& checkpoint,
                                StoredWeights& weights);

}  // namespace tessera
