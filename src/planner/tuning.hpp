#pragma once

#include <cstdint>

#include "tessera/core/units.hpp"

// Every number by which the planner is tuned. None of them enters a bound or a simulated time.
namespace tessera::planner::tuning {

// Choosing among simulated plans.

// The simplest plan wins among those that take at most this times as long as the fastest.
inline constexpr double simplicity_margin = 1.03;
// Not all cuts of a pipeline are tried, and better ones might take this much of that margin.
inline constexpr double gain_of_untried_cuts = 1.008;
// Among equally simple plans, these must be faster by so much: links and kernels are not known more exactly.
inline constexpr double handicap_of_moving_state = 1.015, handicap_of_solver = 1.005;
// A plan as simple as the leader is not tried for a smaller gain than this.
inline constexpr double least_gain = 1.005;
// Measured rates change a plan only for this gain, so that noise seldom changes a run's bits.
inline constexpr double gain_worth_new_plan = 1.05;

// What is listed.

inline constexpr int usual_virtual_stages = 4, most_virtual_stages = 16;
// More than the usual virtual stages are listed while the pipeline would idle for this share of the step.
inline constexpr double idle_worth_another_stage = 0.01;
// So many of a network's input values count as one token of a microbatch.
inline constexpr int numbers_as_a_token = 256;
// Context ranks get no less of a sample than this share of an ample microbatch, unless the deck says so.
inline constexpr int smallest_parts_in_microbatch = 16;
// Of microbatch sizes within this ratio, only the one with least padding is listed.
inline constexpr double like_microbatch_sizes = 1.04;
// A microbatch of so many times the useful size is as fast, for each sample, as any.
inline constexpr int ample_microbatches = 16;
// Sections' times are rounded to these steps before the model is cut.
inline constexpr double cost_steps_an_octave = 32;
// A section with fewer nodes is a single layer. Those are recomputed in runs, and the solver may treat equal ones
// differently, since they do best by alternating column and row splits.
inline constexpr int least_nodes_of_block = 6;
// The most amounts of recomputation between which a pipeline rank chooses.
inline constexpr int most_recomputation_steps = 128;
// Recomputation leaves a share of the budget for gaps in the arena, which are larger where state comes and goes, and
// room for the state of so many sections to be on the move.
inline constexpr double room_for_gaps = 0.01, room_for_gaps_of_moves = 0.04, sections_on_the_move = 2;
// In a pipeline, whose activations are not freed in the reverse of their order, gaps are so many times as large.
inline constexpr double gaps_of_pipeline = 2;
// A plan that is much slower than its bound is listed again, with this share of the budget more to spare.
inline constexpr double further_room = 0.04;
// Other cuts are sought for a simulated plan that takes at most this times as long as the leader.
inline constexpr double worth_cutting_again = 1.1;
// With effort left at the end, the cuts next to each layout's best are simulated, if those come this close.
inline constexpr double worth_nearby_cuts = 1.2;
// Cuts whose trial does not fit are moved again, up to so many times in all.
inline constexpr int most_times_cut = 3;
// Cuts move between any two of few stages, and between neighbours by several of a network's layers at once.
inline constexpr int few_stages = 4, most_layers_moved = 4;
// A rank's blocks make about this many chunks, so that fractions and overlap mean something, and links run at full
// speed well before the usual size. Where latency asks for it they make fewer and larger ones, which still pass through
// a budget.
inline constexpr int chunks_a_rank = 12, fewest_chunks_a_rank = 3, chunks_a_budget = 32;
inline constexpr int64_t smallest_chunk = 16 * KiB, usual_chunk = 64 * MiB, largest_chunk = GiB;

// The order of the search, which matters only where it ends at its limit.

// A candidate waits as if it were so much slower for each way in which it is not the simplest.
inline constexpr double delay_of_complexity = 1.004;
// Cuts are moved, and the solver is asked again on one mesh, after plans that are about as promising have been tried.
inline constexpr double delay_of_cutting = 1.01, delay_of_another_solution = 1.02;
// What recomputing everything, and fetching nothing ahead, are expected to cost until more is known.
inline constexpr double delay_of_recomputation = 0.25, delay_without_prefetch = 1.1;
// Neighbours exchange their messages in step, so about this share of them is waited for, whatever slack the bound sees.
inline constexpr double share_of_messages_exposed = 0.5;
// Transfers that keep a link busy for the share u of a step are expected to add this times u squared to it.
inline constexpr double delay_of_traffic = 0.4;
// In a pipeline, or beside a tensor axis, they add this times u too.
inline constexpr double delay_of_traffic_in_pipeline = 1.2, delay_of_traffic_beside_tensors = 0.25;
// A candidate waits by the factor by which its like have missed what was expected, up to this.
inline constexpr double most_shortfall = 1.15;
// Trials keep pace with the listing, if they are expected within this factor of what is still to be listed.
inline constexpr double reach_of_early_trial = 1.2;
// At so many points of its effort, the search goes straight down to a trial if it expects this share of the leader's
// time.
inline constexpr int most_dives = 20;
inline constexpr double reach_of_dive = 0.85;
// A network's pipeline with a rank for each layer is expected to exceed its bound by this share.
inline constexpr double delay_of_depth = 3;
// A trial that would take all the effort waits as if it were slower by this share, and others by the square of
// theirs.
inline constexpr double delay_of_effort = 0.3;
// Where state moves, a plan that leaves less than this share of the budget free is delayed by so many times the lack.
inline constexpr double comfortable_room = 0.07, delay_of_tightness = 3;
// A guess that overflows the budget waits by this power of its fullness.
inline constexpr double delay_of_overflow = 4;
// Past its share of the effort, the solver is still asked where it is expected within this factor of the leader.
inline constexpr double reach_of_solver_in_time = 1.05;
// The solver leaves a mesh once it has found only Megatron's strategies for so many microbatch sizes.
inline constexpr int most_fruitless_solutions = 2;

// The limit. Effort is a count and not a time, so that the search always ends at the same plan. A unit takes about a
// microsecond.
inline constexpr int64_t most_effort = 12'000'000;
// A graph with more nodes than this gets more in proportion, as each of its trials takes longer.
inline constexpr int64_t nodes_of_large_graph = 1'100;
// A small job gets less: so much for each doubling of its ranks, or for each of those and each node of its graph.
inline constexpr int64_t effort_for_doubling = 1'000'000, effort_for_node_and_doubling = 10'000;
// The first is so many times as much on GPUs, whose jobs are seldom as short as a search.
inline constexpr int64_t worth_of_gpus = 2;
inline constexpr int64_t effort_of_trial = 500, effort_of_instruction = 1, effort_of_placing = 2, effort_of_node = 4,
                         effort_of_lowered_node = 8;
inline constexpr int64_t effort_of_strategy_pair = 2, effort_of_budgeted_pair = 20;
// The shares of it that listing candidates, the solver and moving cuts may take, while trials promise a gain.
inline constexpr double share_of_listing = 0.33, share_of_solver = 0.15, share_of_cutting = 0.1;
// If no plan has fitted by this share, the leanest one is lowered, to see whether any can.
inline constexpr double share_before_leanest = 0.25;
// Megatron's strategies have this share to themselves.
inline constexpr double share_before_solver = 0.55;
// From this share on, the leader's mesh is searched to its end before any other.
inline constexpr double share_before_focus = 0.8;
// Past the limit, so many plans are tried that differ from the leader in offloading nothing.
inline constexpr int most_trials_without_offload = 3;
// What a trial is expected to take for each call or collective, and the most that one may take once some plan fits.
inline constexpr double effort_of_item = 7, share_of_one_trial = 0.35;
inline constexpr int64_t most_effort_of_recut = 100'000, effort_for_runners_up = 200'000;
// When nothing seems to fit: the plans that are lowered to make sure, on each number of ranks.
inline constexpr int most_last_resorts = 4;
// Past this effort of lowering them, counts of ranks are also judged by what other layouts have shown.
inline constexpr int64_t effort_of_last_resorts = 4'000'000;
// The solver may fit a model where Megatron's strategies miss by up to this factor.
inline constexpr double reach_of_solver = 2;
// To find the strategies that keep least, a byte is priced so high that time only breaks ties.
inline constexpr double seconds_of_byte = 1e-7;
// One that misses by no more than this is lowered again with larger chunks, which have less padding.
inline constexpr double near_miss = 1.02;
// Of the gap between such a plan and its estimate, this share is expected again with other numbers of data ranks.
inline constexpr double share_of_gap_that_stays = 0.8;
inline constexpr double seconds_before_progress = 3;

}  // namespace tessera::planner::tuning
