#include "cli/command_line.h"

#include <CLI/CLI.hpp>

#include <map>
#include <memory>

#include "base/log.h"
#include "cli/bench.h"
#include "cli/chat.h"
#include "cli/inspect.h"
#include "cli/logits.h"
#include "cli/pull.h"
#include "cli/serve.h"
#include "cli/synth.h"

namespace bellows {
namespace {

constexpr int kUsageStatus = 2;
constexpr int kMostTokens = 1 << 30;
constexpr int kMostSequences = 64;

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
  add_number(flags, "--max-batch", engine.max_batch, 1, kMostSequences, "Requests that run at once");
  add_number(flags, "--prefill-chunk", engine.prefill_chunk, kPromptAlignment, 8192,
             "Prompt tokens in a step, rounded up to a multiple of 64. Default: 2048 on a GPU, else 256");
  add_number(flags, "--threads", engine.threads, 1, 1024, "CPU threads. Default: one for each core");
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
  flags.add_option("--depth", options.depths, "Prompt tokens of each sequence; a list measures each")
      ->type_name("N,N")
      ->delimiter(',')
      ->take_all()
      ->allow_extra_args(false)
      ->check(CLI::Range(1, kMostTokens).description(""))
      ->default_str(std::to_string(options.depths.front()));
  add_number(flags, "--batch", options.batch, 1, kMostSequences, "Sequences at once");
  add_number(flags, "--steps", options.steps, 1, 1 << 20, "Decode steps to time");
  flags.add_flag("--json", options.json, "Print a line of JSON for each depth");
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
  add_bench(app, chosen);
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
