"""The tuned numbers of the guesser and the planner. They decide how fast text comes, and never what it says.

Most were chosen by the tokens a second of SmolLM2-135M-Instruct on a CPU, on prompts that no benchmark uses. Those of a
small draft model were chosen with that model guessing for SmolLM3-3B in int4, on the package's own prompts.
"""

# --- Sources ---

# For each length of n-gram, longest first: how often the token that last followed it comes again, when that token has
# followed it once, and when it has followed it twice running.
LOOKUP_RELIABILITY = {24: (0.95, 0.98), 8: (0.8, 0.92), 5: (0.62, 0.85)}
LOOKUP_RELIABILITY |= {3: (0.48, 0.75), 2: (0.33, 0.62), 1: (0.15, 0.42)}
# Recycling remembers this many of the likeliest tokens after a token, for this many of its last appearances.
RECYCLED_TOKENS, RECYCLED_APPEARANCES = 8, 4
# How often such a prediction comes true in another place: after the same two tokens, and after the same one.
RECYCLED_AFTER_PAIR, RECYCLED_AFTER_TOKEN = 0.7, 0.5
# The previous-token head chooses among about this many of each mask's likeliest tokens, not the whole vocabulary.
SHORTLIST = 96

# --- Draft models ---

# A draft model offers at most this many tokens.
DRAFT_CANDIDATES = 8
# It takes no step after a guess with a lower chance, even where time has no price, as under `drafting="tree"`.
DRAFT_LEAST_CHANCE = 0.1
# How often the other proposers are taken to guess a token without it, and how many guesses such priors count for.
DRAFT_HITS_ELSEWHERE = 0.3
DRAFT_PRIOR_STEPS = 8.0

# A published drafter: the power that turns its probabilities into those of being picked, how often its favourite is
# picked at first, and the share of the probability that it takes before the other proposers. These are estimates.
PUBLISHED_SHARPNESS = 1.5
PUBLISHED_HITS = 0.75
DRAFT_SHARE = 0.97
MTP_MOST_GUESSES = 5  # In a line.

# The first two of those for a 4-bit copy of the model, and for a smaller model.
COPY_SHARPNESS, COPY_HITS = 3.0, 0.9
SMALL_SHARPNESS, SMALL_HITS = 1.3, 0.7
# A causal LM's shares are pooled with the chances of the other proposers. A token weighs its share plus the floor, to
# the power of the sharpness. The others' odds on it, times the agreement, add that many times its weight. All tokens
# that nobody offers weigh as one with the last share. These and `SMALL_SHARPNESS` are fits by maximum likelihood.
POOL_FLOOR = 0.04
POOL_AGREEMENT = 4.5
POOL_NEITHER = 0.23
PRIOR_DRAFT_TRUST = 1.0, 8.0  # Its hits over those that it has claimed, and how many claims that counts for.
# The record over all calls: how many guesses its prior counts for, and how it fades in each step.
DRAFT_MEMORY = 8.0, 0.997
# A causal LM's own steps look this far ahead, with guesses of at least this chance. Its head is not asked where another
# guess has the second chance.
DRAFT_LOOKAHEAD = 4
LEAST_LOOKAHEAD = 0.1
SURE_LOOKUP = 0.6
LOOKAHEAD_VOCABULARY = 16384  # That head guesses only ids below this, which are the common tokens.
# The time that it is taken to need for a level at first, in steps of one slot, and what Python adds to a row's step.
PRIOR_STEPS_PER_LEVEL = 1.0
DRAFT_HOST_SECONDS = 1.5e-3
# How often its next likeliest guesses make good a miss, after their slots' cost, over the square of its rate of hits.
RUNNER_UP_SHARE = 0.9
MOST_RUNNER_UP_SHARE = 0.35  # Where misses are rare, a slot for them costs most of what it earns.
# Its prefill must be repaid within this many tokens.
DRAFT_HORIZON = 128
# It reads between this many of the model's last tokens and twice as many. That bounds its prefill and its attention.
DRAFT_WINDOW = 768
# With other tokens: the most steps that it takes for a guess, and the least probability of a sequel that it follows.
MOST_DRAFT_STEPS_PER_LEVEL = 4
LEAST_HYPOTHESIS = 0.02

# --- A row's record. Each pair is a prior, and how many steps' evidence it counts for. ---

# In each step the record fades by this factor, so that a source which has failed gets another try.
RECORD_FADING = 0.98
PRIOR_TRUST = 1.0, 4.0  # A source's right guesses over those that its probabilities promised.
PRIOR_HITS = 1.0, 2.0  # The guesses that a step accepts, from all sources.
PRIOR_BLOCK_HITS = 1.3, 1.5  # The right guesses from a fresh block.
PRIOR_BLOCK_GUESSES = 4.0, 1.5  # The guesses that are grown from one.
PRIOR_HEAD_HITS = 0.5, 3.0  # The right guesses of the previous-token head where it has no mask.

# --- The planner ---

# The range of a guess's chance. Rarer ones are not worth growing, and none is certain unless a grammar forces it.
LEAST_CHANCE, MOST_CHANCE = 0.015, 0.97
# A level of a tree holds one guess for this many slots of the row's budget, and no fewer than `LEAST_WIDTH`.
SLOTS_PER_WIDTH, LEAST_WIDTH = 6, 4
# A slot is priced at what it costs in a tree of this size. Later ones cost more, once memory is no longer the limit.
PRICED_TREE = 6
# Growing the head's guesses without a mask takes this share of the time that a block's guesses take. Where a
# block has no guesses of its own, all of that time is the head's.
HEAD_TIME_SHARE = 0.5
# The masks that are left of an ancestor's block guess this well, next to as many masks of a fresh one.
LEFTOVER_WORTH = 0.7
# Under `drafting="tree"` a block is taken to yield at least this many tokens, so that it always gets another try.
LEAST_BLOCK_HITS = 0.5
# The tokens that recycling adds to a step: alone, and beside blocks with at least `GOOD_BLOCK_HITS` right guesses.
RECYCLING_GAIN, RECYCLING_GAIN_BESIDE_BLOCKS, GOOD_BLOCK_HITS = 0.4, 0.06, 0.7
# What Python spends on a row in a step: on recycling, and on looking for guesses at all, whether or not it finds any.
RECYCLING_SECONDS, SEARCH_SECONDS = 6e-4, 3e-4
# What Python spends on growing, planning and walking one guess. It counts only on a GPU, where slots are next to free.
HOST_SECONDS_PER_GUESS = 2e-5
# A batch lasts as long as its slowest row, so the worth of a row's token falls with this power of its pace.
BATCH_FAIRNESS = 8
# A row's pace starts from this many steps without guesses, so that its first few do not decide it.
PACE_HEAD_START = 16
