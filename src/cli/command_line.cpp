#include "cli/command_line.h"

#include <CLI/CLI.hpp>

#include <map>
#include <memory>

#include "base/log.h"
#include "cli/bench.h"
#include "cli/budget.h"
#include "cli/chat.h"
#include "cli/eval.h"
#include "cli/inspect.h"
#include "cli/logits.h"
#include "cli/plan.h"
#include "cli/pull.h"
#include "cli/serve.h"
#include "cli/synth.h"

namespace bellows {
namespace {

constexpr int kUsageStatus = 2;
constexpr int kMostTokens = 1 << 30;
constexpr int kMostSequences = 64;
constexpr double kMostGibibytes = 1 << 20;

template <typename Options>
struct Subcommand {
  CLI::App& flags;
  Options& options;
};

/// Adds a subcommand that, if the arguments name it, becomes `chosen`.
template <typename Options>
Subcommand<Options> add_command(CLI::App& app, Command& chosen, const char* name, const char* description,
                                int (*run)(const Options&)) {
  auto options = std::make_shared<Options>();
  CLI::App& flags = *app.add_subcommand(name, description);
  flags.callback([&chosen, options, run] { chosen = [options, run] { return run(*options); }; });
  return {flags, *options};
}

CLI::Option* add_number(CLI::App& flags, const char* name, int& value, int least, int most,
                        const char* help) {
  CLI::Option* option = flags.add_option(name, value, help)->type_name("N");
  option->check(CLI::Range(least, most).description(""));
  return value >= least ? option->capture_default_str() : option;
}

CLI::Option* add_list(CLI::App& flags, const char* name, std::vector<int>& values, int least, int most,
                      const char* help) {
  return flags.add_option(name, values, help)
      ->type_name("N,N")
      ->delimiter(',')
      ->take_all()
      ->allow_extra_args(false)
      ->check(CLI::Range(least, most).description(""));
}

template <typename Value, typename Choice>
void add_choice(CLI::App& flags, const char* name, Value& value, std::map<std::string, Choice> choices,
                const char* help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto assign = [&value, choices = std::move(choices)](const std::string& text) {
    value = choices.at(text);
  };
  flags.add_option_function<std::string>(name, assign, help)->type_name("NAME")->check(CLI::IsMember(names));
}

void add_model(CLI::App& flags, std::string& model) {
  flags
      .add_option("MODEL,--model", model,
                  "A folder, a Hugging Face id, or synth:volundr-32b-{mixed,int4,bf16}")
      ->type_name("")
      ->required();
}

template <typename Value>
CLI::Option* add_gibibytes(CLI::App& flags, const char* name, Value& value, bool zero_allowed,
                           const char* help) {
  const auto complaint = [zero_allowed](const std::string& text) -> std::string {
    double number = 0;
    const bool sized = CLI::detail::lexical_cast(text, number) && number <= kMostGibibytes;
    if (sized && (number > 0 || (number == 0 && zero_allowed))) return "";
    return text + (zero_allowed ? " is not a number of GiB" : " is not a number of GiB above 0");
  };
  return flags.add_option(name, value, help)->type_name("G")->check(complaint);
}

void add_memory_flags(CLI::App& flags, EngineFlags& engine) {
  std::vector<std::string> profiles;
  profiles.reserve(kProfiles.size());
  for (const Profile& profile : kProfiles) profiles.emplace_back(profile.name);
  flags.add_option("--profile", engine.profile, "Sets --budget-gib and --max-batch for a size of card")
      ->type_name("NAME")
      ->check(CLI::IsMember(profiles));
  add_gibibytes(flags, "--budget-gib", engine.budget_gib, false,
                "The most GPU memory for the whole process. Default: what is free, less room for a desktop");
  add_gibibytes(flags, "--host-gib", engine.host_gib, true,
                "The most host memory, mapped files apart; 0 keeps no caches there. Default: 7.25");
  add_choice<CacheFormat, CacheFormat>(flags, "--cache", engine.cache,
                                       {{"bf16", CacheFormat::Native}, {"int8", CacheFormat::Int8}},
                                       "How keys and values are held; int8 is lossy. Default: bf16");
  flags
      .add_option("--far-cache-slots", engine.far_cache_slots,
                  "Spilled block means that each layer keeps on the GPU; 0 is off. Default: up to 8192")
      ->type_name("N")
      ->check(CLI::Range(0, 1 << 20).description(""));
}

void add_conversation_flags(CLI::App& flags, EngineFlags& engine) {
  CLI::Option* no_reuse = flags.add_flag_callback(
      "--no-reuse", [&engine] { engine.reuse = false; }, "Read every prompt from its start");
  CLI::Option* folder =
      flags.add_option("--session-dir", engine.session_dir, "Keep conversations here across restarts");
  folder->type_name("DIR")->excludes(no_reuse);
  add_gibibytes(flags, "--session-dir-gib", engine.session_dir_gib, false, "The most that they may take")
      ->capture_default_str()
      ->needs(folder);
}

void add_engine_flags(CLI::App& flags, EngineFlags& engine) {
  add_model(flags, engine.model);
  add_choice<decltype(engine.device), DeviceKind>(flags, "--device", engine.device,
                                                  {{"cpu", DeviceKind::Cpu}, {"cuda", DeviceKind::Cuda}},
                                                  "Default: cuda if there is a GPU");
  add_number(flags, "--gpu", engine.gpu, 0, 1023, "Which GPU");
  add_choice<Precision, Precision>(flags, "--precision", engine.precision,
                                   {{"fast", Precision::Fast}, {"exact", Precision::Exact}},
                                   "exact is plain fp32 on the CPU, for checking. Default: fast");
  add_choice<decltype(engine.head), HeadFormat>(
      flags, "--head", engine.head, {{"int8", HeadFormat::Int8}, {"bf16", HeadFormat::Stored}},
      "The output layer's format. Default: int8, or as stored with --precision exact");
  add_number(flags, "--ctx", engine.context, 2, kMostTokens,
             "Tokens in a prompt and its reply. Default: the most that fit");
  add_number(flags, "--max-batch", engine.max_batch, 1, kMostSequences,
             "Requests that run at once. Default: 4, or the profile's");
  add_number(flags, "--prefill-chunk", engine.prefill_chunk, kPromptAlignment, 8192,
             "Prompt tokens in a step, rounded up to a multiple of 64. Default: up to 2048, or 256 on a CPU");
  add_number(flags, "--threads", engine.threads, 1, 1024, "CPU threads. Default: one for each core");
  add_memory_flags(flags, engine);
  add_conversation_flags(flags, engine);
}

void add_serve(CLI::App& app, Command& chosen) {
  auto [flags, options] = add_command(app, chosen, "serve", "Serve the OpenAI API", run_serve);
  add_engine_flags(flags, options.engine);
  flags.add_option("--host", options.host, "The address to listen on")
      ->type_name("HOST")
      ->capture_default_str();
  add_number(flags, "--port", options.port, 0, 65535, "0 takes a free port");
  flags.add_option("--served-model-name", options.served_model_name, "The id in /v1/models. Default: MODEL")
      ->type_name("NAME");
  add_number(flags, "--max-tokens-default", options.default_max_tokens, 0, kMostTokens,
             "The limit for a chat request that sets none; 0 is up to the context's end");
  add_number(flags, "--max-body-mib", options.max_body_mib, 1, 4096, "The largest request body");
}

void add_chat(CLI::App& app, Command& chosen) {
  auto [flags, options] = add_command(app, chosen, "chat", "Chat in the terminal", run_chat);
  add_engine_flags(flags, options.engine);
  flags.add_option("--system", options.system, "The system message");
  flags.add_option("--reasoning-effort", options.reasoning_effort, "none turns reasoning off")
      ->type_name("")
      ->check(CLI::IsMember({"none", "minimal", "low", "medium", "high", "xhigh", "max"}));
  flags.add_option("--temperature", options.temperature, "0 is greedy. Default: the checkpoint's")
      ->type_name("T");
  flags.add_option("--seed", options.seed, "Makes sampling repeatable")->type_name("N");
  add_number(flags, "--max-tokens", options.max_tokens, 1, kMostTokens, "The limit for each reply");
}

void add_plan(CLI::App& app, Command& chosen) {
  auto [flags, options] = add_command(app, chosen, "plan", "Show where every byte would go", run_plan);
  add_engine_flags(flags, options.engine);
  flags.add_flag("--json", options.json, "Print a line of JSON");
}

void add_logits(CLI::App& app, Command& chosen) {
  auto [flags, options] =
      add_command(app, chosen, "logits", "Write the logits of every position", run_logits);
  add_engine_flags(flags, options.engine);
  flags.add_option("--tokens", options.tokens, "A text file of token ids")->type_name("FILE")->required();
  flags.add_option("--out", options.out, "The NumPy file to write")->type_name("FILE")->required();
  add_number(flags, "--step", options.step, 1, 8192,
             "Tokens in a step: up to 8 run as a reply does, more as a prompt. Default: --prefill-chunk");
}

void add_bench(CLI::App& app, Command& chosen) {
  auto [flags, options] = add_command(app, chosen, "bench", "Measure prefill and decoding", run_bench);
  add_engine_flags(flags, options.engine);
  add_list(flags, "--depth", options.depths, 1, kMostTokens,
           "Prompt tokens of each sequence; a list measures each")
      ->default_str(std::to_string(options.depths.front()));
  add_number(flags, "--batch", options.batch, 1, kMostSequences, "Sequences at once");
  add_number(flags, "--steps", options.steps, 1, 1 << 20, "Decode steps to time");
  flags.add_flag("--json", options.json, "Print a line of JSON for each depth");
}

/// `flags`, but for what `changes` says: a model, engine flags or both.
EngineFlags changed_flags(EngineFlags flags, const std::string& changes) {
  CLI::App parser;
  parser.set_help_flag();
  parser.option_defaults()->take_last();
  add_engine_flags(parser, flags);
  parser.get_option("--model")->required(false);
  try {
    parser.parse(changes);
  } catch (const CLI::ParseError& error) {
    throw CLI::ValidationError("--against", error.what());
  }
  return flags;
}

void add_eval(CLI::App& app, Command& chosen) {
  auto [flags, options] =
      add_command(app, chosen, "eval", "Measure needle recall, perplexity and KL divergence", run_eval);
  add_engine_flags(flags, options.engine);
  CLI::Option* text =
      flags.add_option("--text", options.text, "Measure this text's perplexity")->type_name("FILE");
  add_number(flags, "--piece", options.piece, 2, kMostTokens,
             "Tokens in a piece of the text. Default: the context")
      ->needs(text);
  // Options take effect in the order in which they are added, so the engine's have done so by then.
  const auto set_reference = [&eval = options](const std::string& changes) {
    eval.reference = changed_flags(eval.engine, changes);
  };
  CLI::Option* against = flags.add_option_function<std::string>(
      "--against", set_reference,
      "Compare with a reference that differs by this model or these flags, in quotes");
  against->type_name("CHANGES")->needs(text);
  add_number(flags, "--positions", options.positions, 1, kMostTokens, "How many to compare")->needs(against);
  flags.add_flag("--needles", options.needles, "Measure recall even though there is a --text");
  add_list(flags, "--lengths", options.lengths, 1, kMostTokens, "Default: doubling from 1024 to the context");
  add_list(flags, "--depths", options.depths, 0, 100,
           "Where facts are hidden, in per cent. Default: 0,25,50,75,100");
  add_number(flags, "--samples", options.samples, 1, 1000, "Haystacks of each length");
  flags.add_option("--filler", options.filler, "Hide facts in this text. Default: generated sentences")
      ->type_name("FILE");
  add_number(flags, "--seed", options.seed, 0, kMostTokens, "Of the facts and the filler");
  flags.add_flag("--json", options.json, "Print a line of JSON for each result");
}

void add_inspect(CLI::App& app, Command& chosen) {
  auto [flags, options] =
      add_command(app, chosen, "inspect", "Show a checkpoint's contents and faults", run_inspect);
  add_model(flags, options.model);
  CLI::Option* verify = flags.add_flag("--verify", options.verify, "Also read and check every weight");
  flags.add_flag("--tensors", options.tensors, "List the tensors instead")->excludes(verify);
}

void add_pull(CLI::App& app, Command& chosen) {
  auto [flags, options] = add_command(app, chosen, "pull", "Download a model and print its folder", run_pull);
  flags.add_option("MODEL,--model", options.model, "A Hugging Face id: org/name[@revision]")
      ->type_name("")
      ->required();
}

void add_synth(CLI::App& app, Command& chosen) {
  auto [flags, options] =
      add_command(app, chosen, "synth", "Write a checkpoint of random weights", run_synth);
  flags.add_option("NAME", options.name, "volundr-32b-{mixed,int4,bf16}")->type_name("")->required();
  flags.add_option("DIR", options.folder, "A new or empty folder")->type_name("")->required();
}

}  // namespace

Command parse_command_line(int argc, const char* const* argv) {
  CLI::App app("An inference server for Agens Volundr and its neighbours", "bellows");
  app.set_version_flag("--version", "bellows " BELLOWS_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();
  app.failure_message([](const CLI::App* /*app*/, const CLI::Error& error) {
    const std::string message = escape_controls(error.what()) + " (see --help)\n";
    return message.starts_with("bellows: ") ? message : "bellows: " + message;
  });

  Command chosen;
  add_serve(app, chosen);
  add_chat(app, chosen);
  add_plan(app, chosen);
  add_bench(app, chosen);
  add_eval(app, chosen);
  add_logits(app, chosen);
  add_inspect(app, chosen);
  add_pull(app, chosen);
  add_synth(app, chosen);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return [status = app.exit(error) == 0 ? 0 : kUsageStatus] { return status; };
  }
  if (chosen) return chosen;
  std::fputs(app.help().c_str(), stderr);
  return [] { return kUsageStatus; };
}

}  // namespace bellows
