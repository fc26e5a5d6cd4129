#include "channel_cards.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "field_figures.hpp"

namespace tessera::report {
namespace {

std::string channel_name(const ChannelError& channel) {
  return channel.component ? fmt::format("{}[{}]", channel.dataset, *channel.component) : channel.dataset;
}

Markup error_row(const ChannelError& channel) {
  if (!channel.rmse)
    return Markup("<tr><td>{}</td><td colspan='4'>nothing is scored</td></tr>\n", channel_name(channel));
  const double ratio = channel.deviation > 0 ? *channel.rmse / channel.deviation : NAN;
  const bool known = std::isfinite(ratio);
  return Markup(
      "<tr><td>{}</td><td class='number'>{:.4g}</td><td class='number'>{:.4g}</td><td class='number'>{}</td>"
      "<td class='share'><div class='bar'>{}</div></td></tr>\n",
      channel_name(channel), *channel.rmse, channel.deviation, known ? fmt::format("{:.4g}", ratio) : "",
      known ? bar(ratio < 1 ? 0 : 4, ratio, 1) : Markup());
}

Markup error_card(const ChannelRecord& record, int64_t last_step) {
  Markup rows(
      "<tr><th>Channel</th><th class='number'>RMSE</th><th class='number'>Deviation</th>"
      "<th class='number'>RMSE / deviation</th><th></th></tr>\n");
  for (const ChannelError& channel : record.channels) rows += error_row(channel);
  if (const int64_t more = record.channel_count - std::ssize(record.channels); more > 0)
    rows += Markup("<tr><th>and {} more</th></tr>\n", more);
  const std::string caption = fmt::format(
      "Over {} validation sample(s) after step {}{}, in the targets' own units. The deviation is that of those "
      "targets, so "
      "predicting their mean would give a ratio of 1.",
      record.samples, record.step, record.step > last_step ? ", which is past the end of the curves" : "");
  return card("Error by channel", Markup("<table>\n{}</table>\n{}", rows, remark(caption)), true);
}

std::string describe_pictures(const ChannelRecord& record) {
  const Shape& grid = record.grid;
  std::string text = fmt::format("The grid has {} cells.", fmt::join(grid, " × "));
  if (grid.size() > 2) {
    text += " This is its slice [";
    for (const int64_t side : std::span(grid).first(grid.size() - 2)) text += fmt::format("{}, ", side / 2);
    text += ":, :].";
  }
  if (std::ranges::any_of(record.block, [](int64_t side) { return side > 1; }))
    text += fmt::format(" Each point is the mean of {} cells.", fmt::join(record.block, " × "));
  if (record.channel_count > ChannelRecord::most_pictured_channels)
    text += fmt::format(" Only the first {} of {} channels are drawn.", ChannelRecord::most_pictured_channels,
                        record.channel_count);
  return text + " The error is the prediction minus the truth. Grey is missing or masked.";
}

}  // namespace

Markup channel_cards(const Run& run) {
  if (!run.channels) return {};
  const ChannelRecord& record = *run.channels;
  std::map<int64_t, Markup> samples;
  for (const FieldPicture& picture : record.pictures) {
    samples[picture.sample] +=
        Markup("<h3>{}</h3>{}", channel_name(record.channels.at(picture.channel)), field_figures(record, picture));
  }
  Markup cards = error_card(record, run.history.last_step);
  for (auto& [sample, figures] : samples)
    cards += card(fmt::format("Validation sample {}", sample), figures += remark(describe_pictures(record)));
  return Markup("<div class='cards channels'>\n{}</div>", cards);
}

}  // namespace tessera::report
