#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/token_mask.h"
#include "forward/device_model.h"

namespace bellows {

struct Submission {
  GenerationRequest request;
  TokenSink sink;
  /// Once true, the request is dropped without another event. May be null.
  std::shared_ptr<const std::atomic<bool>> cancelled;
};

/// Throws Error if the model can never run the request.
void check_request(const GenerationRequest& request, const DeviceModel& model);

/// Decides what each step holds. Requests start in order of arrival, once their prompt fits the pool. If the
/// pool runs out later, the youngest goes back to wait, and is then replayed to the same bits.
class Scheduler {
 public:
  Scheduler(DeviceModel& model, const TokenMask& mask);
  ~Scheduler();

  /// The request must pass check_request().
  void add(Submission submission);

  /// Runs one step, if there is work. A step that fails ends its own requests; DeviceLost is thrown on.
  void step();
  /// Like step(), but runs only a prompt step. Returns false if there was none to run.
  bool prefill_step();

  /// Ends every request with this error.
  void fail_all(const std::string& error);

  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }

 private:
  struct Task;
  /// A task's next `rows` rows.
  struct Share {
    Task* task;
    int rows;
  };

  void drop_ended();
  void admit();
  [[nodiscard]] bool has_rows(RowClass row_class) const;
  void share_prompt_step();
  void share_reply_step();
  void share_within_pool(RowClass row_class);
  void run(RowClass row_class);
  void run_shares(RowClass row_class);
  void audit() const;

  DeviceModel& model_;
  TokenMask mask_;
  std::deque<std::unique_ptr<Task>> waiting_;   // oldest first
  std::vector<std::unique_ptr<Task>> running_;  // oldest first, and older than all that wait
  int reply_turns_ = 0;                         // reply steps that go before the next prompt step
  std::vector<Share> shares_;                   // of the step being made
  Batch batch_;
};

}  // namespace bellows
