#include "markup.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/version.hpp"

namespace tessera::report {
namespace {

// It holds none of the characters that are escaped.
constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1b2230;--soft:#5d6779;--line:#e1e4ea;
--c0:#2f6fdb;--c1:#dd7418;--c2:#16946c;--c3:#8b5cd6;--c4:#d2436a;--c5:#1596b3;--c6:#8992a3}
@media(prefers-color-scheme:dark){:root{--page:#11141a;--card:#1a1f28;--ink:#e4e8ef;--soft:#98a2b3;--line:#2c333f;
--c0:#6ba1f8;--c1:#f3a355;--c2:#43c59a;--c3:#b394f0;--c4:#f07c9b;--c5:#4fc3dc;--c6:#7d8798}}
*{box-sizing:border-box}
body{margin:0 auto;padding:32px 20px;max-width:1200px;background:var(--page);color:var(--ink);
font:15px/1.45 system-ui,sans-serif;font-variant-numeric:tabular-nums}
h1{margin:0;font-size:26px}h2{margin:0 0 10px;font-size:16px}h3{margin:14px 0 6px;font-size:14px}
h1,p,td{overflow-wrap:anywhere}h1,header p{white-space:pre-wrap}
header{display:flex;flex-wrap:wrap;gap:6px 14px;align-items:center}header p{flex-basis:100%;margin:0}
.status{padding:2px 12px;border:1.5px solid;border-radius:99px;font-weight:600;color:var(--c)}
.tiles{display:flex;flex-wrap:wrap;gap:12px;margin:20px 0 16px}.tiles div{flex:1 1 auto;white-space:nowrap}
.tiles div,section{background:var(--card);border:1px solid var(--line);border-radius:10px;padding:14px 18px;min-width:0}
dt{color:var(--soft);font-size:13px}dd{margin:0;font-size:22px;font-weight:600}
.cards{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr));gap:16px;margin-top:16px}
section{overflow-x:auto}section.wide{grid-column:1/-1}section.wide td{overflow-wrap:normal}
.remark,footer,summary{color:var(--soft);font-size:13px}.remark{margin:8px 0 0}footer{margin-top:20px}
summary{cursor:pointer;margin-top:10px}
table{width:100%;border-collapse:collapse;font-size:14px}
th,td{padding:4px 12px 4px 0;border-top:1px solid var(--line);text-align:left;vertical-align:top}
th{color:var(--soft);font-weight:400}tr:first-child th,tr:first-child td{border-top:0}
.number{text-align:right;white-space:nowrap}.half .number{width:25%}
.total td{font-weight:600}.share{width:30%;vertical-align:middle}
.bar{display:flex;height:10px;gap:1px}.bar.tall{height:20px;margin-bottom:8px}
.bar i{background:var(--c);border-radius:2px}
.key{margin-right:14px;font-size:13px;white-space:nowrap}td .key{font-size:inherit}
.key i{display:inline-block;width:10px;height:10px;margin-right:6px;border-radius:2px;background:var(--c)}
svg{display:block;width:100%;height:auto;margin-top:6px}section.wide svg{min-width:760px}
text{fill:var(--soft);font-size:12px;text-anchor:middle}text.end{text-anchor:end}
.grid{stroke:var(--line)}.curve{fill:none;stroke:var(--c);stroke-width:1.7;stroke-linejoin:round}
.band{fill:var(--c);stroke:var(--c);stroke-linejoin:round;opacity:.3}
circle,rect{fill:var(--c)}rect.idle{fill:var(--line);opacity:.5}
.restart{stroke:var(--c6);stroke-width:1.3;stroke-dasharray:4 3}
text.cell{fill:var(--card);font-size:11px;font-weight:600;pointer-events:none}
.c0{--c:var(--c0)}.c1{--c:var(--c1)}.c2{--c:var(--c2)}.c3{--c:var(--c3)}.c4{--c:var(--c4)}.c5{--c:var(--c5)}
.c6{--c:var(--c6)}
.d1{--d:7 4}.d2{--d:2 3}.d3{--d:9 3 2 3}.curve{stroke-dasharray:var(--d,none)}
.key svg,section.wide .key svg{display:inline-block;width:26px;min-width:0;height:10px;margin:0 6px 0 0}
.key .curve{stroke-width:2.5}
.key.line{display:inline-block;max-width:100%;white-space:normal;overflow-wrap:anywhere}
.key.run{cursor:default}g.run .band{opacity:.14}
.results{overflow-x:auto}.results th{vertical-align:bottom}.results th.number{white-space:normal}.results table{font-size:13px}
.results td:first-child{min-width:150px}
.results .key{margin:0}.outcome{color:var(--c);font-weight:600;white-space:nowrap}
.deck{columns:300px;column-gap:32px}.deck div{break-inside:avoid;padding-bottom:12px}.deck h3{margin:0 0 2px}
.deck th{width:45%}section .deck td,section .choice td,.deck h3,.choice h3{overflow-wrap:anywhere}
.choice{display:grid;grid-template-columns:260px 1fr;gap:0 12px;border-top:1px solid var(--line)}
.choice h3{margin:4px 0}.choice table{table-layout:fixed}.choice td{border:0}.choice td:first-child{width:35%}
.channels h3,.channels section.wide td:first-child{overflow-wrap:anywhere}
.field{display:grid;grid-template-columns:repeat(3,minmax(0,1fr));gap:4px 8px;color:var(--soft);font-size:12px}
.field svg{margin:0;outline:1px solid var(--line);image-rendering:pixelated}
.scale{display:flex;flex-wrap:wrap;justify-content:space-between}.scale svg{order:-1}.scale.shared{grid-column:span 2}
.field.lines{grid-template-columns:repeat(2,minmax(0,1fr))}.field .end{display:block}.gap{fill:var(--c6);opacity:.35}
.field .curve{stroke-linecap:round;vector-effect:non-scaling-stroke}
@media(max-width:560px){body{padding:20px 10px}.tiles div,section{padding:12px}.plot text{font-size:16px}
.choice{grid-template-columns:1fr}.choice td:first-child{width:55%}
.timing table{font-size:11px}.timing th,.timing td{padding-right:4px}.timing tr>:last-child{display:none}
.results tr{display:grid;grid-template-columns:1fr 1fr;padding:8px 0;border-top:1px solid var(--line)}
.results tr:first-child,.results td:empty{display:none}.results td{border:0;text-align:left}
.results td[data-name]::before{content:attr(data-name);display:block;color:var(--soft);font-size:12px}}
)";

// A file's name may be any bytes.
std::string as_utf8(std::string_view bytes) {
  using nlohmann::json;
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

constexpr size_t line_colours = 7, line_dashes = 4, most_named_runs = 8;

Markup line_sample() { return Markup("<svg viewBox='0 0 26 10'><path class='curve' d='M0 5H26'/></svg>"); }

}  // namespace

std::string Markup::escape(std::string_view text) {
  std::string escaped;
  for (const char letter : as_utf8(text)) {
    if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      escaped += fmt::format("&#{};", int{letter});
    } else if (static_cast<unsigned char>(letter) < ' ' && letter != '\n' && letter != '\t') {
      escaped += "&#xFFFD;";
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

Markup card(std::string_view title, const Markup& body, bool wide) {
  return Markup("<section class='{}'><h2>{}</h2>\n{}</section>\n", wide ? "wide" : "half", title, body);
}

Markup remark(std::string_view text) { return Markup("<p class='remark'>{}</p>\n", text); }

Markup swatch(int colour, std::string_view label) {
  return Markup("<span class='key c{}'><i></i>{}</span> ", colour, label);
}

Markup bar(int colour, double part, double whole) {
  if (part <= 0 || whole <= 0) return {};
  return Markup("<i class='c{}' style='width:{:.2f}%'></i>", colour, 100 * std::min(part / whole, 1.0));
}

std::string line_look(size_t number) {
  return fmt::format("c{} d{}", number % line_colours, number / line_colours % line_dashes);
}

Markup line_key(size_t number, std::string_view label) {
  return Markup("<span class='key line {}'>{}{}</span> ", line_look(number), line_sample(), label);
}

std::string run_look(size_t index) { return fmt::format("run r{} {}", index, line_look(index)); }

Markup run_key(size_t index, std::string_view name, size_t runs, bool named) {
  std::string label(name);
  if (runs > most_named_runs) label = named ? fmt::format("{}. {}", index + 1, name) : std::to_string(index + 1);
  return Markup("<span class='key line {}' title='{}'>{}{}</span> ", run_look(index), name, line_sample(), label);
}

Markup page(std::string_view title, const Markup& body, size_t runs) {
  Markup dimming;
  for (size_t index = 0; index < runs; ++index) {
    dimming += Markup("main:has(.key.r{0}:hover) g.run:not(.r{0}){{opacity:.1}}\n", index);
  }
  return Markup(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{} · Tessera</title><style>{}{}</style></head><body>
{}<footer>Written by Tessera {}</footer>
</body></html>
)",
                title, style, dimming, body, version);
}

}  // namespace tessera::report
