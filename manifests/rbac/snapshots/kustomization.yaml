# Restoring snapshots. update: the finalizer that protects one meanwhile. list: the sweep for left-over finalizers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ClusterRole, name: csi-provisioner}
    patch: |-
      - op: add
        path: /rules/-
        value: {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, update]}
      - op: add
        path: /rules/-
        value: {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get]}
