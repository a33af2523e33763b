-- Sends the lines of a file in turn as request bodies, and reports as JSON.
local requests, sent = {}, 0

function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local successes = summary.requests - summary.errors.status
  io.write(string.format('{"rate": %f, "median_ms": %f, "p99_ms": %f, "refused": %d}\n',
    successes / summary.duration * 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    summary.errors.status))
end
