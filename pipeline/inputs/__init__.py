"""Turns a config into a `PreparedRun`, and refuses what cannot work before Ray starts or any weights load.

prepare       The entry point, which calls the other modules in order.
model_source  Finds the model's files, loads its tokenizer, and records which weights its name stood for.
model         Reads the model's limits, and checks the run against them.
judges        Inspects the judge models that the run serves itself.
toolset       Describes the tools for the model, and checks its template and parser.
tool_text     Turns what tools and environments write into token ids.
tables        Reads all of a run's sources, and keeps the held-out rows apart.
prompt_sets   Tokenises the training and held-out prompts, joins named sets, and computes their digest.
stream        Reads training prompts from a stream as the run goes.
prompts       Turns one row into messages, and into the columns that reward functions get.
encoding      Applies the chat template, tokenises, and stores the ids compactly.
sampling      Turns TRL's sampling options into what the generators are asked for.
stages        Gives each stage its prompts and rewards.
schedule      Decides which prompts and seeds make each batch, and when to evaluate and save.
reward_files  Finds the user's files that the rewards need, and the secrets in them.
"""
