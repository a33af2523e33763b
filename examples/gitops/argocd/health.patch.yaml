# A patch for Argo CD's own ConfigMap, argocd-cm. All kinds have the same conditions, and so one script.
data:
  resource.customizations.health.slicewise.dev_InferenceService: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation or status.conditions == nil then
      return {status = "Progressing", message = "Waiting for the Slicewise operator"}
    end

    local holds, message = {}, ""
    for _, condition in ipairs(status.conditions) do
      holds[condition.type] = condition.status == "True"
      if condition.type == "Ready" then
        message = condition.reason .. ": " .. condition.message
      end
    end

    -- Ready stays true through a rollout and after a rollback, so it is asked last.
    local awaiting = (status.rollout or {}).awaiting
    local health = "Progressing"
    if holds.Stalled then
      health = "Degraded"
    elseif holds.Ready and (awaiting == "Approval" or awaiting == "Waking") then
      health = "Suspended"
    elseif holds.Ready and not holds.Reconciling then
      health = "Healthy"
    end
    return {status = health, message = message}
  resource.customizations.health.slicewise.dev_GPUPool: *health
  resource.customizations.health.slicewise.dev_ModelPool: *health
