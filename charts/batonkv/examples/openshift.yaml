# OpenShift, under its restricted-v2 constraint. It turns the Ingress into a Route.
model:
  name: Qwen/Qwen2.5-7B-Instruct
# The platform assigns these from the project's range, and refuses any others.
podSecurityContext: { runAsUser: null, runAsGroup: null, fsGroup: null }
apiKey:
  existingSecret: clients # oc create secret generic clients --from-literal=api-key=YOUR_KEY
ingress:
  enabled: true
  host: llm.apps.example.com
  annotations:
    route.openshift.io/termination: edge
    haproxy.router.openshift.io/timeout: 1h
