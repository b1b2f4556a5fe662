// A mixture of experts: choosing them, the products with those that were chosen, and the sum of their results.

// Each matrix that was chosen is one job, over the rows that chose it. The tasks of all the jobs are shared out together,
// so a step waits for its threads as often as it would for one matrix.
template <class Job>
struct GroupedJobs {
  struct Group {
    Job job;
    int token, task;  // how many the groups before it have
  };

  std::vector<Group> groups;

  template <int Group::*First>
  const Group& owner(int index) const {
    int low = 0;
    for (int count = groups.size(); count > 1; count -= count / 2) low += groups[low + count / 2].*First <= index ? count / 2 : 0;
    return groups[low];
  }

  void prepare(int token) const {
    const Group& group = owner<&Group::token>(token);
    group.job.prepare(token - group.token);
  }

  void compute(int task) const {
    const Group& group = owner<&Group::task>(task);
    group.job.compute(task - group.task);
  }
};

struct RunGrouped {
  const Grouped& call;
  const std::vector<int32_t>& places;  // the rows of the output, by their matrix

  static size_t in_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

  template <class Job>
  void operator()(Kind<Job>) const {
    GroupedJobs<Job> jobs;
    const int tokens = places.size();
    int tasks = 0;
    size_t bytes = 0;
    for (int first = 0, end = 0; first < tokens; first = end) {
      const int index = call.chosen[places[first]];
      while (end < tokens && call.chosen[places[end]] == index) ++end;
      Matrix weight = call.weight;
      weight.data += index * weight.bytes();
      const Job job({weight, call.x, call.out, end - first, 1, places.data() + first, call.sharing});
      jobs.groups.push_back({job, first, tasks});
      tasks += tasks_of(job), bytes += in_lines(job.bytes());
    }
    char* memory = static_cast<char*>(scratch(bytes));
    for (auto& group : jobs.groups) group.job.work_in(memory), memory += in_lines(group.job.bytes());
    parallel<&GroupedJobs<Job>::prepare>(int64_t(tokens) * call.weight.columns < kSerialInputs ? 1 : call.threads, tokens, jobs);
    parallel<&GroupedJobs<Job>::compute>(call.threads, tasks, jobs);
  }
};

void grouped(const Grouped& call) {
  const std::vector<int32_t> places = by_matrix(call.chosen, call.choices);
  int matrices = 0;
  for (size_t i = 0; i < places.size(); ++i) matrices += !i || call.chosen[places[i]] != call.chosen[places[i - 1]];
  if (matrices) with_job(call.weight.format, places.size() / matrices, RunGrouped{call, places});
}

// A NaN counts as the largest, so that it reaches the token's result.
void route(const Route& call) {
  for (int token = 0; token < call.tokens; ++token) {
    const float* logits = call.logits + size_t(token) * call.experts;
    int32_t* chosen = call.chosen + size_t(token) * call.k;
    float* weights = call.weights + size_t(token) * call.k;
    for (int expert = 0; expert < call.experts; ++expert) {
      const float logit = logits[expert];
      int at = min(expert, call.k);
      for (; at && (logit > weights[at - 1] || logit != logit); --at)
        if (at < call.k) chosen[at] = chosen[at - 1], weights[at] = weights[at - 1];
      if (at < call.k) chosen[at] = expert, weights[at] = logit;
    }
    const float peak = weights[0], *summed = call.renormalize ? weights : logits;
    Floats totals{};
    for (int i = 0, count = call.renormalize ? call.k : call.experts; i < count; i += kLanes)
      totals += lane_numbers() < count - i ? exp(load_some(summed + i, count - i) - peak) : Floats{};
    const float total = reduce<kSum, float>(totals);
    for (int i = 0; i < call.k; i += kLanes)
      store_some(weights + i, exp(load_some(weights + i, call.k - i) - peak) / total, call.k - i);
  }
}

struct MixJob : Mix {
  void run(int token) const {
    for (int i = 0; i < width; i += kLanes) {
      Floats sum{};
      for (size_t row = size_t(token) * k, end = row + k; row < end; ++row)
        sum = fma(load_some(x + row * width + i, width - i), splat(weights[row]), sum);
      store_some(out + size_t(token) * width + i, sum, width - i);
    }
  }
};

void mix(const Mix& call) {
  parallel<&MixJob::run>(int64_t(call.tokens) * call.width < kSerialInputs ? 1 : call.threads, call.tokens, MixJob{call});
}
