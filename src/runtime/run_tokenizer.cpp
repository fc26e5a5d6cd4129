#include "run_tokenizer.hpp"

#include "tessera/io/pretrained.hpp"

namespace tessera {

ModelFiles settle_model_files(const RunSetup& setup, const TokenData* /*train*/, const TokenData* /*validation*/,
                              const Job& job) {
  ModelFiles files = setup.header.model_files;
  if (!setup.training) return files;
  job.agree([&] {
    if (!setup.checkpoint) {
      files = read_model_files(setup.settings.model);
    } else if (!same_value(setup.header.deck, setup.deck.resolved(setup.architecture), "model.tokenizer")) {
      files = reread_model_files(setup.settings.model, files);
    }
  });
  return files;
}

}  // namespace tessera
