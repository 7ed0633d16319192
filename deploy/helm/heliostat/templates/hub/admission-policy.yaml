{{- /*
Two policies, which both act only on creation.

The first gives a RayCluster an image, and a label in its head pod's template. The second gives a
pod with that label the hub's address, CA and token. Those are entries of lists, and a later
`kubectl apply` of the user's manifest replaces each list that it names. In the RayCluster, that
could drop our volume and keep its mount, and no head pod could be made again.

If a policy fails, the object is made unchanged. Kubernetes has one exception: for a few seconds
after an API server starts or the RayCluster CRD is installed, it answers 503 where a policy
applies. KubeRay tries again.
*/}}
{{- if and (include "heliostat.isHub" .) .Values.hub.admissionPolicy.enabled }}
{{- $apiVersion := include "heliostat.admissionApiVersion" . }}
{{- $name := include "heliostat.name" . }}
{{- $labels := include "heliostat.labels" (list . "hub") }}
{{- $image := include "heliostat.image" . }}
{{- $tls := include "heliostat.tlsSecret" . }}
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}-rayclusters
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels: {heliostat/hub: {{ quote .Release.Name }}}
    objectSelector:
      matchExpressions: [{key: heliostat/adopt, operator: NotIn, values: ["false"]}]
    resourceRules:
      - {apiGroups: [ray.io], apiVersions: [v1], resources: [rayclusters], operations: [CREATE]}
  matchConditions:
    - name: autoscales
      expression: object.?spec.?enableInTreeAutoscaling.orValue(false) == true
    # A RayCronJob's own labels never reach its clusters.
    - name: head-has-not-opted-out
      expression: >-
        object.spec.headGroupSpec.template.?metadata.?labels[?'heliostat/adopt'].orValue('') != 'false'
  variables:
    - {name: options, expression: "object.spec.?autoscalerOptions.orValue({})"}
    - {name: head, expression: object.spec.headGroupSpec.template}
    - name: hasOwnImage
      expression: variables.options.?image.orValue('') != ''
    - name: command
      expression: >-
        (variables.options.?command.orValue([]) + variables.options.?args.orValue([]))
        .map(word, string(word)).join(' ').findAll('\\S+').join(' ')
    # The image is what runs, so its tag counts before `rayVersion`.
    - name: rayVersion
      expression: >-
        (variables.head.spec.containers[0].?image.orValue('').findAll('/ray(-[a-z]+)?:[0-9]+[.][0-9]+')
        .map(found, found.split(':')[1]) + object.spec.?rayVersion.orValue('').findAll('^[0-9]+[.][0-9]+'))
    - name: againstAnyChange
      expression: >-
        object.spec.?upgradeStrategy.?type.orValue('') == 'Recreate'
        ? 'upgradeStrategy.type is Recreate, so KubeRay would delete every pod if the cluster were replaced with its own manifest'
        : object.spec.?managedBy.orValue('ray.io/kuberay-operator') != 'ray.io/kuberay-operator'
        ? 'managedBy names a controller that runs its pods elsewhere'
        : ''
    # The reasons for which `heliostat adopt` refuses, as far as a manifest shows them.
    - name: againstOurImage
      expression: >-
        variables.hasOwnImage ? ''
        : !variables.command.matches(r'^((/bin/)?bash -l?c( --)? ?)?((ulimit( [\w-]+)+ ?; ?)?(exec )?(ray kuberay-autoscaler( --(cluster-name|cluster-namespace|gcs-address)[ =][^\s;&|]+)+|\$KUBERAY_GEN_AUTOSCALER_START_CMD))?$')
        ? 'autoscalerOptions has a command of your own, which another image may not be able to run'
        : variables.options.?resources.?limits.?memory.optMap(limit,
        quantity(string(limit)).isGreaterThan(quantity('0')) && quantity(string(limit)).isLessThan(quantity('256Mi'))).orValue(false)
        ? 'the memory limit in autoscalerOptions.resources is below 256Mi'
        {{- if ne .Values.image.pullPolicy "Never" }}
        : variables.options.?imagePullPolicy.orValue('') == 'Never'
        ? 'autoscalerOptions.imagePullPolicy is Never, so another image could not be pulled'
        {{- end }}
        : ([variables.options] + variables.head.spec.containers).exists(each, each.?env.orValue([]).exists(entry,
        entry.name + '=' + entry.?value.orValue('') in ['HELIOSTAT_SIDECAR=idle', 'HELIOSTAT_MODE=shadow']))
        ? 'the head pod has HELIOSTAT_SIDECAR=idle or HELIOSTAT_MODE=shadow, so Heliostat is not meant to scale from there'
        : size(variables.rayVersion) > 0
        && int(variables.rayVersion[0].split('.')[0]) * 1000 + int(variables.rayVersion[0].split('.')[1]) < 2047
        ? 'Ray ' + variables.rayVersion[0] + ' is older than 2.47, the oldest that Heliostat is tested with'
        : ''
    - name: refusal
      expression: "variables.againstAnyChange != '' ? variables.againstAnyChange : variables.againstOurImage"
  mutations:
    # It is one patch, so a failure changes nothing.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.refusal != ''
          ? (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/annotations/adopt.heliostat~1skipped', value: variables.refusal}]
          : (has(object.spec.autoscalerOptions) ? [] : [JSONPatch{op: 'add', path: '/spec/autoscalerOptions', value: {}}])
          + (variables.hasOwnImage ? []
          : [JSONPatch{op: 'add', path: '/spec/autoscalerOptions/image', value: {{ toJson $image }}}])
          + (variables.hasOwnImage || has(variables.options.imagePullPolicy) ? []
          : [JSONPatch{op: 'add', path: '/spec/autoscalerOptions/imagePullPolicy', value: {{ toJson .Values.image.pullPolicy }}}])
          + (has(variables.head.metadata) ? [] : [JSONPatch{op: 'add', path: '/spec/headGroupSpec/template/metadata', value: {}}])
          + (variables.head.?metadata.?labels.hasValue() ? []
          : [JSONPatch{op: 'add', path: '/spec/headGroupSpec/template/metadata/labels', value: {}}])
          + (variables.head.?metadata.?labels[?'heliostat/hub'].hasValue() ? []
          : [JSONPatch{op: 'add', path: '/spec/headGroupSpec/template/metadata/labels/heliostat~1hub', value: {{ toJson .Release.Name }}}])
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-rayclusters
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}-rayclusters
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}-head-pods
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  {{- if $tls }}
  # Only `ca.crt` is read. A ConfigMap would not do: once the last binding that names one is
  # deleted, the API server stops watching ConfigMaps for good, and would hand out an old CA.
  paramKind: {apiVersion: v1, kind: Secret}
  {{- end }}
  matchConstraints:
    objectSelector:
      matchLabels: {heliostat/hub: {{ quote .Release.Name }}, ray.io/node-type: head}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: has-an-autoscaler
      expression: object.spec.containers.exists(each, each.name == 'autoscaler')
  variables:
    - {name: address, expression: {{ include "heliostat.hubAddress" . | toJson | quote }}}
    - name: index
      expression: object.spec.containers.map(each, string(each.name)).indexOf('autoscaler')
    - {name: sidecar, expression: "object.spec.containers[variables.index]"}
    - {name: path, expression: "'/spec/containers/' + string(variables.index)"}
    - {name: env, expression: "variables.sidecar.?env.orValue([])"}
    - {name: mounts, expression: "variables.sidecar.?volumeMounts.orValue([])"}
    - {name: volumes, expression: "object.spec.?volumes.orValue([])"}
    - {name: pullSecrets, expression: "object.spec.?imagePullSecrets.orValue([])"}
    # Our CA would not fit another hub, and that hub is not to be sent a token for ours.
    - name: reportsHere
      expression: >-
        variables.env.all(each, each.name != 'HELIOSTAT_HUB' || each.?value.orValue('') == variables.address)
    - name: newEnv
      expression: >-
        [
        {'name': 'HELIOSTAT_HUB', 'value': variables.address},
        {{- if $tls }}
        {'name': 'HELIOSTAT_HUB_CA', 'value': variables.env.exists(each, each.name == 'HELIOSTAT_HUB_CA_FILE')
        ? '' : string(params.?data[?'ca.crt'].orValue(''))}
        {{- else }}
        {'name': 'HELIOSTAT_HUB_PLAINTEXT', 'value': 'true'}
        {{- end }}
        ].filter(ours, variables.reportsHere && ours.value != '' && !variables.env.exists(each, each.name == ours.name))
    - name: needsToken
      expression: >-
        variables.reportsHere && object.spec.?serviceAccountName.orValue('') != ''
        && !variables.volumes.exists(each, each.name == 'heliostat-hub-token')
        && !variables.mounts.exists(each, each.mountPath.matches('^/var/run/secrets/heliostat-hub(/|$)'))
    - name: newPullSecrets
      expression: >-
        {{ toJson .Values.image.pullSecrets }}.filter(name,
        variables.sidecar.image.startsWith({{ printf "%s:" .Values.image.repository | toJson }})
        && !variables.pullSecrets.exists(each, each.?name.orValue('') == name))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (size(variables.env) > 0 ? [] : [JSONPatch{op: 'add', path: variables.path + '/env', value: []}])
          + variables.newEnv.map(each, JSONPatch{op: 'add', path: variables.path + '/env/-', value: each})
          + (size(variables.pullSecrets) > 0 ? [] : [JSONPatch{op: 'add', path: '/spec/imagePullSecrets', value: []}])
          + variables.newPullSecrets.map(name, JSONPatch{op: 'add', path: '/spec/imagePullSecrets/-', value: {'name': name}})
          + (size(variables.volumes) > 0 ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (size(variables.mounts) > 0 ? [] : [JSONPatch{op: 'add', path: variables.path + '/volumeMounts', value: []}])
          + (!variables.needsToken ? [] : [
          JSONPatch{op: 'add', path: '/spec/volumes/-', value: {
          'name': dyn('heliostat-hub-token'),
          'projected': dyn({'sources': [{'serviceAccountToken': {'audience': 'heliostat-hub', 'path': 'token'}}]})}},
          JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: {
          'name': dyn('heliostat-hub-token'), 'mountPath': dyn('/var/run/secrets/heliostat-hub'), 'readOnly': dyn(true)}}])
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-head-pods
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}-head-pods
  {{- with $tls }}
  paramRef: {name: {{ quote . }}, namespace: {{ quote $.Release.Namespace }}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
